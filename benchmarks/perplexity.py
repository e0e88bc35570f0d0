"""Granite's perplexity and size in each format. Run `python -m benchmarks.perplexity`."""

import argparse
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_megamoe as mm
from benchmarks import llama_cpp
from benchmarks.decode import example
from benchmarks.layers import stored_bytes
from jax_megamoe.checkpoints import Checkpoint
from jax_megamoe.nnx import Constant, MoE
from jax_megamoe.runtime.choice import IMPLEMENTATIONS

granite = example("granite")

WINDOW = 512
Q4_0 = "q4_0"

ROWS = {
    "bf16": (jnp.bfloat16,),
    "fp8": (jnp.float8_e4m3fn, jnp.bfloat16),
    "int8": (jnp.bfloat16, jnp.int8),
    "int4": (jnp.bfloat16, jnp.int8),
    Q4_0: (jnp.bfloat16,),
    "mxfp4": (jnp.bfloat16, jnp.float8_e4m3fn),
}
"""The experts' formats, and the dtypes of the rows that each is measured with."""


class Result(NamedTuple):
    """How one model reads the text.

    Attributes:
        change: of the perplexity, relative to that with bf16 experts and float32 rows.
        error: the standard error of `change`, over the tokens' paired losses.
        divergence: the mean Kullback-Leibler divergence from that model's predictions, in nats.
    """

    format: str
    rows: str
    expert_bytes: int
    perplexity: float
    change: float
    error: float
    divergence: float

    def __str__(self) -> str:
        return (
            f"| {self.format} | {self.rows} | {self.expert_bytes / 1e6:,.0f} MB "
            f"| {self.perplexity:.3f} | {self.change:+.2%} ± {self.error:.2%} "
            f"| {self.divergence:.4f} |"
        )


def measure(
    formats: Iterable[str] = ROWS,
    windows: int = 16,
    implementation: str | None = None,
    whole: bool = False,
) -> Iterator[Result]:
    """The baseline, then each format, on `windows` runs of `WINDOW` tokens that are read apart.

    With `whole`, the other matrices are rounded too: as the example rounds them, or all to Q4_0.
    """
    checkpoint = Checkpoint(granite.NAME)
    texts = granite.sample_text(checkpoint, windows * WINDOW).reshape(windows, WINDOW)
    exact = granite.load(checkpoint, format="bf16", compute_dtype=jnp.float32, round_dense=False)
    baseline = list(_predictions(exact, texts))
    yield _result("bf16", exact, baseline, baseline, texts)

    for format in formats:
        moe = exact.moe if format == "bf16" else _quantized(exact.moe, format)
        model = _with_dense_rounded(exact, format) if whole else exact
        for rows in ROWS[format]:
            changed = _with_options(moe, compute_dtype=rows, implementation=implementation)
            rounded = dataclasses.replace(model, moe=changed)
            yield _result(format, rounded, _predictions(rounded, texts), baseline, texts)


def _encoded(matrix: jax.Array, format: str) -> mm.QArray:
    return llama_cpp.q4_0(matrix) if format == Q4_0 else mm.quantize(matrix, format)


def _with_dense_rounded(model: Any, format: str) -> Any:
    def rounded(name: str, matrix: jax.Array) -> Any:
        own = Q4_0 if format == Q4_0 else granite.dense_format(name, format)
        return jax.device_put(_encoded(matrix, own))

    layers = model.layers | {name: rounded(name, model.layers[name]) for name in ("qkv", "out")}
    embedding = rounded("embedding", model.embedding)
    return dataclasses.replace(model, embedding=embedding, layers=layers)


def _quantized(floats: MoE, format: str) -> MoE:
    moe = _with_options(floats, quantize="int4_1x32_f16" if format == Q4_0 else format)
    for weight in (weight for weight in moe.config.weights() if weight.format):
        layers = [_encoded(layer, format) for layer in getattr(floats, weight.name)[...]]
        stack = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
        delattr(moe, weight.name)
        for key, array in weight.entries(stack).items():
            setattr(moe, key, Constant(jax.device_put(array)))
    return moe


def _with_options(moe: MoE, **options: Any) -> MoE:
    changed = nnx.clone(moe)
    changed.config = dataclasses.replace(moe.config, **options)
    return changed


def _predictions(model: Any, texts: np.ndarray) -> Iterator[jax.Array]:
    return (jax.nn.log_softmax(granite.logits(model, text[:-1])) for text in texts)


def _result(
    format: str, model: Any, predictions: Iterable[jax.Array], baseline: list, texts: np.ndarray
) -> Result:
    by_window = [_per_token(*window) for window in zip(predictions, baseline, texts, strict=True)]
    loss, excess, divergence = np.concatenate(by_window, axis=1, dtype=np.float64)
    return Result(
        format,
        np.dtype(model.moe.config.compute_dtype).name,
        stored_bytes(model.moe.experts),
        np.exp(loss.mean()),
        np.expm1(excess.mean()),
        excess.std() / np.sqrt(excess.size),
        divergence.mean(),
    )


@jax.jit
def _per_token(found: jax.Array, baseline: jax.Array, text: jax.Array) -> jax.Array:
    """The loss, its excess over the baseline's, and the divergence, from log-probabilities."""
    next_tokens = jnp.arange(len(found)), text[1:]
    divergence = jnp.sum(jnp.exp(baseline) * (baseline - found), axis=-1)
    return jnp.stack([-found[next_tokens], baseline[next_tokens] - found[next_tokens], divergence])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    parser.add_argument("--implementation", choices=IMPLEMENTATIONS)
    parser.add_argument("--whole", action="store_true", help="round the other matrices too")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error("--windows must be at least 1")
    print("| Experts | Rows | Size | Perplexity | Change | Divergence |\n" + "|---" * 6 + "|")
    for result in measure(**vars(arguments)):
        print(result, flush=True)


if __name__ == "__main__":
    main()
