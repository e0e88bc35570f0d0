"""The busiest rank under Granite's routing, with and without a plan from another text.

Run `python -m benchmarks.placement`. It counts slots, and times nothing.
"""

import argparse
import inspect
import itertools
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


def texts_of(checkpoint: Checkpoint, count: int) -> np.ndarray:
    """That many tokens of three texts that come with Python: two of prose, and one of code."""
    tokenizer = granite.tokenizer_of(checkpoint)
    chapter = pydoc_data.topics.topics["compound"]
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in chapter.split("\n\n"))
    others = [tokenizer.encode(text).ids for text in (prose, inspect.getsource(argparse))]
    if (shortest := min(map(len, others))) < count:
        raise ValueError(f"the shortest text has {shortest} tokens, fewer than {count}")
    texts = [granite.sample_text(checkpoint, count), *(tokens[:count] for tokens in others)]
    return np.array(texts, np.int32)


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


def table(counts: np.ndarray) -> Iterator[str]:
    """Of counts `[texts, windows, layers, E]`. A cell is the mean layer, and then the worst."""
    prose, other_prose, code = counts.sum(axis=1)
    even, odd = (counts[:, first::2].sum(axis=(0, 1)) for first in (0, 1))
    trials = {
        "Prose | The same": (prose, prose),
        "Prose | Other prose": (prose, other_prose),
        "Prose | Code": (prose, code),
        "Half of all three | The other half": (even, odd),
    }
    columns = ["Ranks", "Planned on", "Tested on", "No plan", *(f"`spare={n}`" for n in SPARES)]
    yield f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|"
    for ranks, (name, (planned, tested)) in itertools.product(RANKS, trials.items()):
        in_order = np.indices(planned.shape)[1]
        plans = [in_order, *(mm.place_experts(planned, ranks, spare=n) for n in SPARES)]
        ratios = [[busiest(*pair, ranks) for pair in zip(tested, p, strict=True)] for p in plans]
        cells = (f"{np.mean(layers):.2f} ({max(layers):.2f})" for layers in ratios)
        yield f"| {ranks} | {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, in each text")
    if (windows := parser.parse_args().windows) < 2:
        parser.error("--windows must be at least 2")
    checkpoint = Checkpoint(granite.NAME)
    texts = texts_of(checkpoint, windows * WINDOW).reshape(-1, windows, WINDOW)
    model = granite.load(checkpoint, format="bf16", compute_dtype=jnp.bfloat16, round_dense=False)
    counts = np.array([[counts_of(model, window) for window in text] for text in texts])
    print("\n".join(table(counts)))


if __name__ == "__main__":
    main()
