"""Streams Granite's answer to a question, with every MoE layer going through `mega_moe`.

python examples/generate.py "What is the capital of France?"
python examples/generate.py --format int4
python examples/generate.py --expert-parallel 4
python examples/generate.py --adapters adapters
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterable

import granite
import jax
import jax.numpy as jnp
import jinja2.sandbox
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jax_megamoe as mm
from jax_megamoe.checkpoints import Checkpoint, load_moe

ROWS = {
    "f32": jnp.float32,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "e4m3": jnp.float8_e4m3fn,
    "int8": jnp.int8,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=granite.NAME, help="a Granite-MoE Hub name or folder")
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest answer")
    parser.add_argument(
        "--format",
        choices=granite.FORMATS,
        help="of the experts: by default fp8, or what adapters were tuned on",
    )
    parser.add_argument(
        "--rows",
        choices=ROWS,
        help="what tokens and intermediates are rounded to: by default what is fastest",
    )
    parser.add_argument("--adapters", help="a PEFT folder or Hub name, as from finetune.py")
    parser.add_argument("--implementation", help="of mega_moe; by default the fastest that runs")
    parser.add_argument(
        "--expert-parallel",
        type=int,
        default=1,
        metavar="RANKS",
        help="shard the experts over this many devices; a CPU is split into as many",
    )
    arguments = parser.parse_args()
    if min(arguments.max_tokens, arguments.expert_parallel) < 1:
        parser.error("--max-tokens and --expert-parallel must be at least 1")
    return arguments


def settle_format(checkpoint: Checkpoint, arguments: argparse.Namespace) -> None:
    """Adapters run over the format and rows that they were tuned with."""
    if arguments.adapters and not arguments.format:
        last = checkpoint.config["num_hidden_layers"] - 1
        tuned, _ = load_moe(checkpoint, last, adapters=arguments.adapters)
        rows = (name for name, dtype in ROWS.items() if tuned.compute_dtype == dtype)
        arguments.format = tuned.format or "bf16"
        arguments.rows = arguments.rows or next(rows, None)
    arguments.format = arguments.format or "fp8"
    fastest = {"fp8": "e4m3", "bf16": "bf16"}
    otherwise = "int8" if jax.default_backend() == "cpu" else "bf16"
    arguments.rows = arguments.rows or fastest.get(arguments.format, otherwise)


def expert_mesh(ranks: int, num_experts: int) -> jax.sharding.Mesh | None:
    if ranks == 1:
        return None
    if num_experts % ranks:
        raise ValueError(f"{ranks} devices do not divide the {num_experts} experts")
    jax.config.update("jax_num_cpu_devices", ranks)
    if ranks > jax.device_count():
        raise ValueError(f"{ranks} devices were asked for, and there are {jax.device_count()}")
    return jax.make_mesh((ranks,), (granite.EXPERT_AXIS,), (jax.sharding.AxisType.Auto,))


def choose_implementation(arguments: argparse.Namespace, hidden: int, intermediate: int) -> str:
    """The one requested, or the fastest that runs here, tried before any weight is read."""

    def layer(implementation: str) -> jax.Array:
        gate = jnp.zeros((1, intermediate, hidden), jnp.bfloat16)
        experts = mm.Experts(gate, gate, gate.mT)
        if arguments.format != "bf16":
            experts = experts.quantize(arguments.format)
        x = jnp.zeros((1, hidden))
        options = {"compute_dtype": ROWS[arguments.rows], "implementation": implementation}
        return mm.mega_moe(x, *mm.route(x[:, :1], 1), experts, **options)

    lower = jax.jit(layer, static_argnums=0).lower
    if arguments.implementation:
        lower(arguments.implementation)
        return arguments.implementation
    for implementation in ("cuda", "cpu"):
        with contextlib.suppress(NotImplementedError):  # a named implementation never falls back
            lower(implementation)
            return implementation
    return "reference"


def chat_prompt(checkpoint: Checkpoint, question: str) -> str:
    """The question in the model's own chat format."""
    template = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    template = template or checkpoint.path("chat_template.jinja").read_text(encoding="utf-8")
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return jinja.from_string(template).render(
        messages=[{"role": "user", "content": question}],
        add_generation_prompt=True,
        strftime_now=time.strftime,
    )


def stream(tokenizer: Tokenizer, tokens: Iterable[int], end_token: int) -> list[float]:
    """Prints the answer as it comes, and returns the time at which each token did."""
    decoder, arrivals = DecodeStream(skip_special_tokens=True), []
    for token in tokens:
        arrivals.append(time.perf_counter())
        if token == end_token:
            break
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()
    return arrivals


def answer(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(arguments.model)
    tokenizer = granite.tokenizer_of(checkpoint)
    prompt = tokenizer.encode(chat_prompt(checkpoint, arguments.prompt)).ids
    mesh = expert_mesh(arguments.expert_parallel, checkpoint.config.get("num_local_experts", 0))
    granite.read_settings(checkpoint)  # refuses another kind of model
    settle_format(checkpoint, arguments)
    sizes = checkpoint.config["hidden_size"], checkpoint.config["intermediate_size"]
    implementation = choose_implementation(arguments, *sizes)
    model = granite.load(
        checkpoint,
        format=arguments.format,
        compute_dtype=ROWS[arguments.rows],
        mesh=mesh,
        implementation=implementation,
        adapters=arguments.adapters,
    )

    print(f"\n> {arguments.prompt}\n", flush=True)
    start = time.perf_counter()
    tokens = granite.generate(model, prompt, arguments.max_tokens)
    arrivals = stream(tokenizer, tokens, checkpoint.config["eos_token_id"])

    ranks, device = arguments.expert_parallel, jax.devices()[0].device_kind
    print(f'\nimplementation="{implementation}" on {ranks} x {device}')
    print(f"experts in {arguments.format}, rows in {arguments.rows}")
    print(f"compiled and read {len(prompt)} prompt tokens in {arrivals[0] - start:.1f} s")
    if steps := len(arrivals) - 1:
        print(f"decoded {steps} tokens at {steps / (arrivals[-1] - arrivals[0]):.1f} tokens/s")


def main() -> None:
    try:
        answer(parse_arguments())
    except (FileNotFoundError, NotImplementedError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
