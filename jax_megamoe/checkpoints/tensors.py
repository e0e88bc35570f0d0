"""One layer's state as its checkpoint's tensors: the reverse of reading them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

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


class Recipe(NamedTuple):
    """How a tensor follows from some weights. Without `make` it is quantised, and cannot."""

    name: str
    weights: tuple[str, ...]
    make: Callable[[Values], np.ndarray] | None


class Change(NamedTuple):
    """A tensor's new values.

    Attributes:
        precision: the format or dtype that the block holds them in, and any that they are cut to.
        is_coarser: that precision cannot hold the old values.
        needs_dtype: transformers would round them, unless config.json names a dtype that has room.
    """

    values: np.ndarray
    precision: str
    is_coarser: bool
    needs_dtype: bool


def recipes_of(block: StoredBlock, config: MoEConfig) -> Iterator[Recipe]:
    """Raises if a tensor is missing, or cannot take the block's values."""
    for weight in config.router_weights() + config.outer_weights():
        name, make = block.name_of(weight.name), partial(_plain, weight)
        stem = name.removesuffix(".weight") if weight.trainable else None
        yield _checked(block, Recipe(name, (weight.name,), make), weight.shape, stem)
    shared = [block.shared(config)] if config.shared_intermediate else []
    for bank in (block.routed(config), *shared):
        for stored in find_layout(block.checkpoint, bank):
            yield from _bank_recipes(block, bank, stored)


def change_of(
    recipe: Recipe, old: np.ndarray, config: MoEConfig, state: HostArrays, merge: bool, dtype: Any
) -> Change | None:
    """None if the tensor stays as it is. It keeps its dtype where that holds the new values.

    `dtype` may round any tensor but the router's, where that would change the choice of experts.
    """
    assert recipe.make is not None
    new = recipe.make(partial(_values, state, config.lora_scale if merge else None))
    new, key = new.reshape(old.shape), recipe.weights[0]
    if old.dtype not in schemes.FLOATS:
        new = new.astype(old.dtype)
        return None if np.array_equal(new, old) else Change(new, "int32", False, False)

    routes = key in [weight.name for weight in config.router_weights()]
    cut = dtype is not None and not routes
    wanted = np.dtype(old.dtype if dtype is None else dtype)
    new = new.astype(wanted if cut or _fits(new, wanted) else jnp.promote_types(wanted, new.dtype))
    if new.dtype == old.dtype and new.tobytes() == old.tobytes():
        return None
    format = next((weight.format for weight in config.weights() if weight.name == key), None)
    dtypes = ([] if format else [state[key].dtype]) + ([wanted] if cut else [])
    precision = " as ".join(map(str, filter(None, [format, *map(str, dtypes)])))
    is_coarser = not all(_fits(old, own) for own in dtypes) or bool(format)
    # transformers keeps a choice bias in float32, whatever the model's dtype.
    needs_dtype = key != "choice_bias" or new.dtype != old.dtype
    return Change(new, precision, is_coarser, needs_dtype)


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    if jnp.promote_types(values.dtype, dtype) == dtype:
        return True
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes()


def _bank_recipes(block: StoredBlock, bank: Bank, stored: Stored) -> Iterator[Recipe]:
    experts, shape = range(bank.count), bank.shape(stored)
    kinds: list[tuple] = [("", schemes.VALUE_SUFFIXES, shape)]
    kinds += [("_bias", schemes.BIAS_SUFFIXES, shape[:1])] if bank.biased else []
    for held in [experts] if stored.stacked else [range(e, e + 1) for e in experts]:
        stem = stored.stem.format(expert=held[0])
        for ending, suffixes, own_shape in kinds:
            name = schemes.find(block.checkpoint, stem, suffixes) or stem + suffixes[0]
            weights = tuple(bank.prefix + matrix + ending for matrix in stored.holds)
            recipe = Recipe(name, weights, partial(_of_experts, stored, weights, held))
            yield _checked(block, recipe, (len(held), *own_shape), None if ending else stem)


def _checked(block: StoredBlock, recipe: Recipe, shape: tuple, stem: str | None) -> Recipe:
    """`stem` is that of a matrix, which may be quantised."""
    old = block.checkpoint[recipe.name]
    if stem and not schemes.holds_plain_floats(block.checkpoint, stem):
        return recipe._replace(make=None)
    if old.size != math.prod(shape):
        raise ValueError(
            f"{recipe.name} has shape {old.shape}, which cannot hold the block's {shape}"
        )
    return recipe


def _plain(weight: Weight, values: Values) -> np.ndarray:
    """Kernels are stored `[out, in]`."""
    return values(weight.name).T if weight.trainable else values(weight.name)


def _of_experts(stored: Stored, weights: tuple, experts: range, values: Values) -> np.ndarray:
    def one(expert: int) -> np.ndarray:
        parts = [values(name, expert) for name in weights]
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
    update = lora_scale * state[b][expert].astype(np.float32) @ state[a][expert].astype(np.float32)
    return np.where(update == 0, value.astype(np.float32), value.astype(np.float32) + update)
