"""Between a block's adapters and saved ones: finding them, and the options that they bring."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.checkpoints import adapter_file, peft_folder
from jax_megamoe.checkpoints.adapter_file import AdapterFile
from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.factors import Factors, LayerAdapters, widest_of
from jax_megamoe.checkpoints.files import Files
from jax_megamoe.checkpoints.peft_folder import PeftFolder
from jax_megamoe.checkpoints.reading import placed
from jax_megamoe.checkpoints.transaction import Transaction
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.config import adapter_keys
from jax_megamoe.layers.state import Arrays
from jax_megamoe.moe.experts import MATRICES

Saved = PeftFolder | AdapterFile

FILES = (peft_folder.CONFIG, peft_folder.WEIGHTS, adapter_file.NAME)
FLOAT_OPTIONS = ("dtype", "param_dtype", "router_dtype")


def adapters_in(files: Files, block: StoredBlock, config: MoEConfig) -> Saved | None:
    if files.has_file(peft_folder.CONFIG):
        return PeftFolder(files, block, config)
    if files.has_file(adapter_file.NAME):
        return AdapterFile(files.path(adapter_file.NAME), block, config)
    return None


def read_adapters(
    where: str | os.PathLike | Literal[False] | None,
    blocks: Sequence[StoredBlock],
    config: MoEConfig,
) -> dict[int, LayerAdapters]:
    """By layer, for those of `blocks` that have any. `where` is `load_moe`'s `adapters`."""
    if where is False:
        return {}
    block = blocks[0]
    if where is None:
        saved = adapters_in(block.checkpoint, block, config)
    elif (path := Path(where).expanduser()).is_file():
        saved = AdapterFile(path, block, config)
    elif (saved := adapters_in(Files(where, peft_folder.CONFIG, None), block, config)) is None:
        raise FileNotFoundError(f"{path / peft_folder.CONFIG} is missing")
    if saved is None:
        return {}
    for block in blocks:
        saved.check_whole(block.layer)
    found = {b.layer: saved.read(b.layer) for b in blocks if b.layer in saved.layers}
    if where is not None and not found:
        raise ValueError(
            f"{saved.name} has no adapters for the experts of layer {blocks[0].layer}: it is for "
            f"other layers or models (it has those of {saved.layers})"
        )
    if not (every := [factors for layer in found.values() for factors in layer.matrices.values()]):
        return {}
    widest = widest_of(*every)  # a block has one rank and one alpha

    def alike(layer: LayerAdapters) -> LayerAdapters:
        matrices = {n: f.as_rank(widest.rank, widest.alpha) for n, f in layer.matrices.items()}
        return replace(layer, matrices=matrices)

    return {number: alike(layer) for number, layer in found.items()}


def options_for(
    saved: Sequence[LayerAdapters], config: MoEConfig, given: dict[str, Any]
) -> dict[str, Any]:
    """The options of a block that holds these layers' adapters. Those that are `given` win."""
    if not saved:
        return given
    recorded = [_recorded(layer.options, given) for layer in saved]
    if unlike := [options for options in recorded if options != recorded[0]]:
        raise ValueError(
            f"the layers in {saved[0].name} were tuned with different options, {recorded[0]} and "
            f"{unlike[0]}: load each run of like layers on its own"
        )
    widest = next(iter(saved[0].matrices.values()))
    names = tuple(name for name in MATRICES if any(name in layer.matrices for layer in saved))
    if given.get("lora_rank", widest.rank) != widest.rank:
        raise ValueError(
            f"lora_rank={given['lora_rank']!r}, but {saved[0].name} has rank {widest.rank}"
        )
    if not set(names) <= set(given.get("lora_matrices") or MATRICES):
        raise ValueError(
            f"lora_matrices={given['lora_matrices']!r}, but {saved[0].name} adapts {names}"
        )
    own = {
        "lora_rank": widest.rank,
        "lora_alpha": None if widest.alpha == widest.rank else float(widest.alpha),
        "lora_matrices": None if names == config.matrices else names,
    }
    return recorded[0] | own | given


def adapter_state(
    config: MoEConfig, layer: int, saved: LayerAdapters | None, key: jax.Array | None
) -> Arrays:
    """Those that are saved, and for the other matrices new ones, which change no result.

    A layer's new ones are the same alone and in a stack.
    """
    state: Arrays = {}
    for name, factors in saved.matrices.items() if saved else ():
        state |= placed(config, dict(zip(adapter_keys(name), factors[:2], strict=True)))
    for number, weight in enumerate(config.adapter_weights()):
        if weight.name not in state:
            own = jax.random.fold_in(jax.random.key(0) if key is None else key, layer)
            state |= config.draw(weight, jax.random.fold_in(own, number), _unannotated)
    return state


def of_block(config: MoEConfig, state: HostArrays, options: dict[str, Any]) -> LayerAdapters:
    """One layer's adapters, with the `options` that loading them should restore."""
    alpha = float(config.lora_alpha or config.lora_rank)

    def factors(name: str) -> Factors:
        a, b = (np.asarray(state[key], np.float32) for key in adapter_keys(name))
        return Factors(a, b, alpha)

    return LayerAdapters("the block", {name: factors(name) for name in config.adapted}, options)


def write_adapters(
    transaction: Transaction,
    layers: Mapping[int, LayerAdapters | None],
    old: Saved | None,
    block: StoredBlock,
    config: MoEConfig,
    base: dict[str, Any],
) -> None:
    """Writes `old` with these layers' adapters replaced, or removed. `base` names the model."""
    kept, (settings, tensors) = {}, old.rest() if old else ({}, {})
    if old is not None:
        for layer in layers:
            old.check_whole(layer)
        kept = {layer: old.read(layer) for layer in old.layers if layer not in layers}
        for name in FILES[:2] if isinstance(old, PeftFolder) else FILES[2:]:
            transaction.remove(name)
    kept |= {layer: adapters for layer, adapters in layers.items() if adapters}
    if kept or tensors:
        peft_folder.write_folder(transaction, kept, block, config, settings | base, tensors)


def _recorded(options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """From JSON, and without those that go with an option which is given otherwise."""
    dropped = set(given) | (set(FLOAT_OPTIONS) if {"dtype", "param_dtype"} & set(given) else set())
    format = "fp8" if given.get("quantize") is True else given.get("quantize")
    if format is not None and format != options.get("quantize", False):
        dropped.add("compute_dtype")

    def decoded(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(decoded(name, item) for item in value)
        return jnp.dtype(value) if name.endswith("dtype") else value

    return {name: decoded(name, value) for name, value in options.items() if name not in dropped}


def _unannotated(value: jax.Array) -> tuple[jax.Array, None]:
    return value, None
