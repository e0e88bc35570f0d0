"""Tunes LoRA adapters on all of Granite's expert layers, over frozen FP8 or 4-bit weights.

python examples/finetune.py --format int4 --text notes.txt
python examples/generate.py --adapters adapters
"""

import argparse
import dataclasses
import pathlib
import sys
from functools import partial
from typing import Any, NamedTuple

import generate
import granite
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import trange

from jax_megamoe.checkpoints import Checkpoint

SAMPLE_TOKENS = 22_000


class Windows(NamedTuple):
    """Runs of a text: each token, the one after it, and whether it is text and not padding."""

    tokens: Any
    targets: Any
    mask: Any

    def at(self, index: int) -> "Windows":
        return Windows(*(array[index] for array in self))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=granite.NAME, help="a Granite-MoE Hub name or folder")
    parser.add_argument("--text", type=pathlib.Path, help="by default, Python's language reference")
    parser.add_argument("--output", type=pathlib.Path, default="adapters", help="a PEFT folder")
    parser.add_argument("--format", choices=granite.FORMATS, default="fp8", help="of the experts")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=256, help="tokens in a step")
    parser.add_argument("--held-out", type=int, default=1024, help="tokens, from the text's end")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--devices", type=int, default=1, help="that the experts are sharded over")
    arguments = parser.parse_args()
    for name in ("rank", "steps", "batch", "held_out", "devices", "learning_rate"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    output = arguments.output
    if not output.parent.is_dir():
        parser.error(f"--output needs the folder {output.parent}, which does not exist")
    if output.is_file() or any(output.glob("*.safetensors")):
        parser.error(f"{output} is a file, or holds earlier results: give another --output")
    return arguments


def read_text(checkpoint: Checkpoint, arguments: argparse.Namespace) -> tuple[Windows, Windows]:
    """The windows to train on, and those that are held out."""
    if arguments.text is None:
        tokens = granite.sample_text(checkpoint, SAMPLE_TOKENS)
    else:
        text = arguments.text.read_text(encoding="utf-8")
        tokens = np.array(granite.tokenizer_of(checkpoint).encode(text).ids, np.int32)
    if (cut := len(tokens) - arguments.held_out - 1) < 2:
        raise ValueError(
            f"the text has {len(tokens)} tokens, too few to hold out {arguments.held_out} and train"
        )
    return windows(tokens[:cut], arguments.batch), windows(tokens[cut:], arguments.batch)


def windows(tokens: np.ndarray, length: int) -> Windows:
    columns = tokens[:-1], tokens[1:], np.ones(len(tokens) - 1, bool)
    return Windows(*(np.pad(a, (0, -len(a) % length)).reshape(-1, length) for a in columns))


@jax.jit
def total_loss(model: granite.Granite, window: Windows) -> Array:
    logits = granite.logits(model, window.tokens, window.mask)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, window.targets)
    return losses.sum(where=window.mask)


def mean_loss(model: granite.Granite, text: Windows) -> float:
    """In nats a token."""
    total = sum(float(total_loss(model, text.at(index))) for index in range(len(text.tokens)))
    return total / text.mask.sum()


def with_adapters(model: granite.Granite, adapters: nnx.State) -> granite.Granite:
    graph, _, frozen = nnx.split(model.moe, nnx.LoRAParam, ...)
    return dataclasses.replace(model, moe=nnx.merge(graph, adapters, frozen))


def tuned(model: granite.Granite, text: Windows, arguments: argparse.Namespace) -> granite.Granite:
    optimizer = optax.adam(optax.cosine_decay_schedule(arguments.learning_rate, arguments.steps))

    @partial(jax.jit, donate_argnums=(1, 2))
    def step(model: granite.Granite, adapters: nnx.State, state: Any, window: Windows) -> tuple:
        def loss(adapters: nnx.State) -> Array:
            return total_loss(with_adapters(model, adapters), window) / window.mask.sum()

        value, gradients = jax.value_and_grad(loss)(adapters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    adapters = jax.tree.map(jnp.copy, nnx.state(model.moe, nnx.LoRAParam))
    state, order = optimizer.init(adapters), np.random.default_rng(0).permutation(len(text.tokens))
    for index in (progress := trange(arguments.steps, desc="Tuning", unit="step")):
        adapters, state, loss = step(model, adapters, state, text.at(order[index % len(order)]))
        progress.set_postfix(loss=f"{loss:.3f}")
    return with_adapters(model, adapters)


def train(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(arguments.model)
    text, held_out = read_text(checkpoint, arguments)
    model = granite.load(
        checkpoint,
        format=arguments.format,
        compute_dtype=jnp.bfloat16,
        mesh=generate.expert_mesh(arguments.devices, checkpoint.config.get("num_local_experts", 0)),
        lora_rank=arguments.rank,
    )
    before = mean_loss(model, held_out)
    model = tuned(model, text, arguments)
    model.moe.save_adapters(arguments.output, checkpoint, range(model.moe.config.num_layers))
    print(f"loss on held-out tokens: {before:.4f} before, {mean_loss(model, held_out):.4f} after")
    print(f"saved the adapters in {arguments.output}")


def main() -> None:
    arguments = parse_arguments()
    try:
        train(arguments)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
