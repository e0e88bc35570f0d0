"""The busiest rank under Granite's routing, with and without a plan from another text.

Run `python -m benchmarks.placement`. It counts slots, and times nothing.
"""

import argparse
import inspect
import pydoc_data.topics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from benchmarks.decode import example
from jax_megamoe.checkpoints import Checkpoint

granite = example("granite")

WINDOW = 512
RANKS = (8, 16)
SPARES = (0, 1, 2, 4)


def texts_of(checkpoint: Checkpoint, count: int) -> dict[str, np.ndarray]:
    """That many tokens of three texts that come with Python. The plan is made from the first."""
    tokenizer = granite.tokenizer_of(checkpoint)
    chapter = pydoc_data.topics.topics["compound"]
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in chapter.split("\n\n"))
    texts = {
        "The plan's own": granite.sample_text(checkpoint, count),
        "Another chapter": tokenizer.encode(prose).ids,
        "Source code": tokenizer.encode(inspect.getsource(argparse)).ids,
    }
    if (shortest := min(map(len, texts.values()))) < count:
        raise ValueError(f"the shortest text has {shortest} tokens, fewer than {count}")
    return {name: np.array(tokens[:count], np.int32) for name, tokens in texts.items()}


@jax.jit
def counts_of(model: Any, tokens: jax.Array) -> jax.Array:
    """`[layers, E]`: how many of a text's slots chose each expert."""

    def of_layer(x: jax.Array, layer: jax.Array) -> jax.Array:
        _, routing = model.moe(x, return_routing=True, layer=layer)
        return mm.expert_counts(routing.topk_ids, model.moe.config.num_experts)

    inputs = granite.moe_inputs(model, tokens)
    return jax.lax.map(lambda pair: of_layer(*pair), (inputs, jnp.arange(len(inputs))))


def busiest(counts: np.ndarray, placement: np.ndarray, ranks: int) -> float:
    """One layer's busiest rank over its mean rank, when copies share their expert's slots."""
    shares = counts[placement] / np.bincount(placement)[placement]
    loads = shares.reshape(ranks, -1).sum(axis=1)
    return loads.max() / loads.mean()


def table(counts: dict[str, np.ndarray]) -> Iterator[str]:
    """A cell is the mean over the layers, and then the worst layer."""
    planned_on = next(iter(counts.values()))
    in_order = np.indices(planned_on.shape)[1]
    yield "| Ranks | Text | No plan | " + " | ".join(f"`spare={n}`" for n in SPARES) + " |"
    yield "|---" * (3 + len(SPARES)) + "|"
    for ranks in RANKS:
        plans = [in_order, *(mm.place_experts(planned_on, ranks, spare=n) for n in SPARES)]
        for name, own in counts.items():
            ratios = [[busiest(*pair, ranks) for pair in zip(own, p, strict=True)] for p in plans]
            cells = (f"{np.mean(layers):.2f} ({max(layers):.2f})" for layers in ratios)
            yield f"| {ranks} | {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, in each text")
    if (windows := parser.parse_args().windows) < 1:
        parser.error("--windows must be at least 1")
    checkpoint = Checkpoint(granite.NAME)
    texts = texts_of(checkpoint, windows * WINDOW)
    model = granite.load(checkpoint, format="bf16", compute_dtype=jnp.bfloat16, int8_dense=False)
    counts = {
        name: np.sum([counts_of(model, window) for window in text.reshape(windows, -1)], axis=0)
        for name, text in texts.items()
    }
    print("\n".join(table(counts)))


if __name__ == "__main__":
    main()
