"""transformers' Granite experts as a peer, in both dtypes and both of its CPU implementations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import random_layer
from benchmarks.harness import Contender, Step
from benchmarks.random_layer import GRANITE, Batch


def contenders(prepare: Callable[[str, str], Step]) -> list[Contender]:
    """`prepare` takes the names of a dtype and of an implementation."""
    return [
        Contender(f"{label} {kind}", functools.partial(prepare, dtype, kind))
        for label, dtype in (("f32", "float32"), ("bf16", "bfloat16"))
        for kind in ("eager", "grouped_mm")
    ]


def module(dtype: str) -> Any:
    """With the random layer's weights. `config._experts_implementation` says how it runs."""
    import torch
    from transformers.models.granitemoe import modeling_granitemoe as granite

    config = granite.GraniteMoeConfig(
        hidden_size=GRANITE.hidden,
        intermediate_size=GRANITE.intermediate,
        num_local_experts=GRANITE.num_experts,
        num_experts_per_tok=GRANITE.top_k,
    )
    layer, experts = granite.GraniteMoeExperts(config), random_layer.experts(GRANITE)
    weights = {"gate_up_proj": np.hstack([experts.gate, experts.up]), "down_proj": experts.down}
    layer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return layer.to(getattr(torch, dtype))


def inputs(batch: Batch, dtype: str) -> tuple[Any, Any, Any]:
    import torch

    def floats(array: np.ndarray) -> Any:
        return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype))

    return floats(batch.x), torch.from_numpy(batch.ids).long(), floats(batch.weights)
