"""One layer's state as its checkpoint's tensors: the reverse of reading them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.checkpoints import schemes
from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.layouts import Stored
from jax_megamoe.checkpoints.weights import Bank, HostArrays, find_layout
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.config import adapter_keys
from jax_megamoe.layers.state import Weight, fetch
from jax_megamoe.quant import QArray, dequantize

Values = Callable[..., np.ndarray]
"""Gives an entry of the state by its name, or with a second argument one expert's part of it."""


def names_of(block: StoredBlock, config: MoEConfig) -> list[str]:
    """The tensors that hold the block. Raises if one is missing, or cannot take its values."""
    return [name for name, _ in _recipes(block, config)]


def tensors_of(
    block: StoredBlock, config: MoEConfig, state: HostArrays, file: str, *, merge: bool, dtype: Any
) -> HostArrays:
    """Those of the block's tensors that lie in `file`, each in its stored shape."""
    checkpoint, found = block.checkpoint, {}
    values = partial(_values, state, config.lora_scale if merge else None)
    for name, make in _recipes(block, config):
        if checkpoint.file_of(name) == file:
            old = checkpoint[name]
            own_dtype = dtype if dtype is not None and old.dtype in schemes.FLOATS else old.dtype
            found[name] = make(values).reshape(old.shape).astype(own_dtype)
    return found


def _recipes(block: StoredBlock, config: MoEConfig) -> Iterator[tuple[str, Callable]]:
    """Each tensor's name, and a function that makes it from `Values`."""
    for weight in config.router_weights() + config.outer_weights():
        name = _checked(block, block.name_of(weight.name), weight.shape, weight.trainable)
        yield name, partial(_plain, weight)
    shared = [block.shared(config)] if config.shared_intermediate else []
    for bank in (block.routed(config), *shared):
        for stored in find_layout(block.checkpoint, bank):
            yield from _bank_recipes(block, bank, stored)


def _bank_recipes(block: StoredBlock, bank: Bank, stored: Stored) -> Iterator[tuple[str, Callable]]:
    experts, shape = range(bank.count), bank.shape(stored)
    kinds: list[tuple] = [("", schemes.VALUE_SUFFIXES, shape)]
    kinds += [("_bias", schemes.BIAS_SUFFIXES, shape[:1])] if bank.biased else []
    for held in [experts] if stored.stacked else [range(e, e + 1) for e in experts]:
        stem = stored.stem.format(expert=held[0])
        for ending, suffixes, own_shape in kinds:
            name = schemes.find(block.checkpoint, stem, suffixes) or stem + suffixes[0]
            make = partial(_of_experts, stored, f"{bank.prefix}{{}}{ending}", held)
            yield _checked(block, name, (len(held), *own_shape)), make


def _checked(block: StoredBlock, name: str, shape: tuple[int, ...], is_float: bool = True) -> str:
    old = block.checkpoint[name]
    if is_float and old.dtype not in schemes.FLOATS:
        raise ValueError(
            f"{name} of {block.checkpoint.name} is quantised, and only floats are written: give "
            "the model's unquantised checkpoint, or keep the adapters with save_adapters"
        )
    if old.size != math.prod(shape):
        raise ValueError(f"{name} has shape {old.shape}, which cannot hold the block's {shape}")
    return name


def _plain(weight: Weight, values: Values) -> np.ndarray:
    """Kernels are stored `[out, in]`."""
    return values(weight.name).T if weight.trainable else values(weight.name)


def _of_experts(stored: Stored, key: str, experts: range, values: Values) -> np.ndarray:
    def one(expert: int) -> np.ndarray:
        parts = [values(key.format(name), expert) for name in stored.holds]
        whole = np.stack(parts, axis=int(stored.interleaved)).reshape(-1, *parts[0].shape[1:])
        return whole.T if stored.transposed else whole

    return np.stack([one(expert) for expert in experts])


def _values(
    state: HostArrays, lora_scale: float | None, name: str, expert: Any = ...
) -> np.ndarray:
    value = jax.tree.map(lambda leaf: leaf[expert], fetch(state, name))
    if isinstance(value, QArray):
        with jax.set_mesh(None):
            value = np.asarray(dequantize(value, jnp.float32))
    a, b = adapter_keys(name)
    if lora_scale is None or a not in state:
        return value
    return value.astype(np.float32) + lora_scale * state[b][expert] @ state[a][expert]
