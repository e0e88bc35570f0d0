"""Granite 3.1 1B on the CPU: examples/generate.py's model beside llama.cpp."""

import dataclasses
import functools
import importlib
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, host, llama_cpp
from benchmarks.harness import Contender, Missing, Step, Timed
from benchmarks.report import Section
from jax_megamoe.checkpoints import Checkpoint

QUESTION = "What is the capital of France? Describe that city at length."
NUM_TOKENS = 48
PROMPT_TOKENS = 512

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
"""llama.cpp's format for each of ours. Both multiply them by rows rounded to int8."""

_LONGER = 15  # An answer or a prompt takes a second or more.
_ROOT = pathlib.Path(__file__).parent.parent


def decode(seconds: float) -> Iterator[Section]:
    """Both answer the same prompts greedily. Loading and compiling are not timed."""
    comparisons = [one for format in PEERS for one in _compare(format, _LONGER * seconds)]
    note = ""
    if "llama.cpp" in comparisons[0].timings:
        note = f"llama.cpp was built with {', '.join(llama_cpp.features(_gguf('Q8_0')))}."
    title = f"Granite 3.1 1B: one token of an answer of {NUM_TOKENS}, and a prompt"
    yield Section(title, comparisons, host.machine(), note=note)


def _compare(format: str, seconds: float) -> Iterator[harness.Comparison]:
    @functools.cache
    def model() -> Any:
        options = {"format": format, "compute_dtype": jnp.int8, "implementation": "cpu"}
        return example("granite").load(_checkpoint_and_prompt()[0], **options)

    def compare(
        name: str, expected: str, ours: Callable[[Any], Step], peer: Callable[[str], Step]
    ) -> harness.Comparison:
        workload = harness.Workload(
            f"{name}, {format} beside {PEERS[format]}",
            lambda answer: None if expected in answer else f"it answered {answer!r}",
        )
        peers = [Contender("llama.cpp", lambda: peer(PEERS[format]))]
        example = Contender("examples/generate.py", lambda: ours(model()))
        return harness.compare(workload, example, peers, seconds)

    token = compare("one token", "Paris", _ours, _llama_cpp)
    cost = _cost_of_a_token(model()) if token.ours else {}
    yield dataclasses.replace(token, **cost)
    yield compare(f"{PROMPT_TOKENS} of a prompt", "Par", _ours_reading, _llama_cpp_reading)


def _cost_of_a_token(model: Any) -> dict[str, float]:
    """It reads every weight once, apart from the experts that it does not choose."""
    share = model.settings.num_experts_per_tok / model.moe.config.num_experts
    parts = [((model.embedding, model.layers, model.moe.router), 1), (model.moe.experts, share)]
    leaves = [(leaf, used) for part, used in parts for leaf in jax.tree.leaves(part)]
    counts = np.array([leaf.size * used for leaf, used in leaves])
    bits = np.array([jax.dtypes.itemsize_bits(leaf.dtype) for leaf, _ in leaves])
    return {"flops": 2 * float(counts.sum()), "bytes_moved": float(counts @ bits) / 8}


def example(name: str) -> ModuleType:
    """The examples are scripts that import each other by bare name."""
    if (folder := str(_ROOT / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _checkpoint_and_prompt() -> tuple[Checkpoint, str]:
    try:
        checkpoint = Checkpoint(example("granite").NAME)
    except OSError as error:
        raise Missing(f"the model cannot be read: {error}") from error
    return checkpoint, example("generate").chat_prompt(checkpoint, QUESTION)


def _ours(model: Any) -> Step:
    granite, (checkpoint, prompt) = example("granite"), _checkpoint_and_prompt()
    tokenizer = granite.tokenizer_of(checkpoint)

    def step(_: int) -> Timed:
        stream = granite.generate(model, tokenizer.encode(prompt).ids, NUM_TOKENS)
        tokens, arrivals = zip(*((token, time.perf_counter()) for token in stream), strict=True)
        return Timed(tokenizer.decode(tokens), (arrivals[-1] - arrivals[0]) / (NUM_TOKENS - 1))

    return step


def _llama_cpp(kind: str) -> Step:
    llama_cpp.require_program()
    path, prompt = _gguf(kind), _checkpoint_and_prompt()[1]
    return lambda _: llama_cpp.complete(path, prompt, NUM_TOKENS)


def _long_prompt() -> tuple[Any, list[int]]:
    """The tokenizer, and `PROMPT_TOKENS` tokens that "Par", of "Paris", should follow."""
    granite, checkpoint = example("granite"), _checkpoint_and_prompt()[0]
    tokenizer = granite.tokenizer_of(checkpoint)
    end = tokenizer.encode("\n\nThe capital of France is").ids
    return tokenizer, granite.sample_text(checkpoint, PROMPT_TOKENS - len(end)).tolist() + end


def _ours_reading(model: Any) -> Step:
    tokenizer, prompt = _long_prompt()
    return lambda _: tokenizer.decode([*example("granite").generate(model, prompt, 1)])


def _llama_cpp_reading(kind: str) -> Step:
    llama_cpp.require_program()
    path, (tokenizer, prompt) = _gguf(kind), _long_prompt()
    return lambda _: llama_cpp.read(path, tokenizer.decode(prompt), PROMPT_TOKENS)


def _gguf(kind: str) -> pathlib.Path:
    path = _ROOT / "build" / f"granite-{kind.lower()}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(".part")
        llama_cpp.write_gguf(_checkpoint_and_prompt()[0], unfinished, kind)
        unfinished.rename(path)
    return path
