"""The way back: a block in a copy of its checkpoint, or its adapters in PEFT's folder."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub.utils import tqdm
from jax.experimental import multihost_utils

from jax_megamoe.checkpoints import adapters, model_config, peft_folder
from jax_megamoe.checkpoints.block import StoredBlock, as_layers, blocks_of
from jax_megamoe.checkpoints.changes import Place, change_of, places_of
from jax_megamoe.checkpoints.checkpoint import CONFIG, Checkpoint
from jax_megamoe.checkpoints.destination import NOTES, Destination, notes_of, writable
from jax_megamoe.checkpoints.processes import on_first_process
from jax_megamoe.checkpoints.reading import entries_that_differ, is_as_stored
from jax_megamoe.checkpoints.schemes import FLOATS
from jax_megamoe.checkpoints.shards import Raw, Shard
from jax_megamoe.checkpoints.transaction import changing
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.origin import Origin
from jax_megamoe.layers.moe.routed import adapter_keys
from jax_megamoe.layers.state import Arrays

Source = str | os.PathLike | Checkpoint
StateOf = Callable[[int], HostArrays]
"""Gives the block's state in one of its layers, by that layer's number in the model."""


def save_moe(
    folder: str | os.PathLike,
    config: MoEConfig,
    arrays: Arrays,
    source: Source,
    layer: int | Sequence[int],
    *,
    merge: bool = True,
    dtype: Any = None,
    model_type: str | None = None,
) -> None:
    """Writes a copy of a checkpoint, with a block in place of that of its layer.

    It is all or nothing. Every process must call it, the first one writes, and each returns when
    the files are there. `MoE.save_pretrained` is built on this.

    Each tensor keeps its name, shard and layout. The source's other files are copied too, except
    hidden ones, other forms of the weights, and those that `folder` already has. If `source` is the
    Hub name that the block was loaded from, the copy is of the same commit.

    Args:
        folder: for the copy. It may be `source` itself, or hold an earlier copy of it, whose other
            blocks stay.
        config: the block's config, as from `load_moe`.
        arrays: the block's state. Quantised experts are written as floats.
        source: a Hub name, a folder or a `Checkpoint`. Its quantised tensors cannot be changed.
        layer: the block's layer in it, or those of a stack.
        merge: adds the adapters to the matrices. Otherwise they lie beside the model, in PEFT's
            files, which transformers and `load_moe` both apply.
        dtype: of the block's float tensors. By default each keeps the checkpoint's if that holds
            its values exactly, and otherwise widens. The router is never rounded.
        model_type: as in `load_moe`.

    Example:
        >>> save_moe("tuned", *load_moe(name, range(24)), name, range(24))
    """
    if dtype is not None and np.dtype(dtype) not in FLOATS:
        raise ValueError(f"dtype must be None or a float of 16 bits or more; got {np.dtype(dtype)}")
    write = functools.partial(_write_model, merge=merge, dtype=dtype)
    _run(write, folder, config, arrays, source, layer, model_type)


def save_adapters(
    path: str | os.PathLike,
    config: MoEConfig,
    arrays: Arrays,
    source: Source,
    layer: int | Sequence[int],
    *,
    model_type: str | None = None,
) -> None:
    """Writes a block's adapters as PEFT does, for `load_moe(source, layer, adapters=path)`.

    `path` is a folder, in which other layers' adapters stay. The block's other weights must be
    those of `source`, in any format. The rest is as in `save_moe`.
    """
    if not config.lora_rank:
        raise ValueError("the block has no adapters to save: its lora_rank is 0")
    _run(_write_adapters, path, config, arrays, source, layer, model_type)


def _run(
    write: Callable[[Destination, StateOf], None],
    folder: str | os.PathLike,
    config: MoEConfig,
    arrays: Arrays,
    source: Source,
    layer: Any,
    model_type: str | None,
) -> None:
    """Calls `write` in the first process, while it holds the folder."""
    layers, _ = as_layers(layer)
    if len(set(layers)) != len(layers) or len(layers) != (config.num_layers or 1):
        raise ValueError(
            f"layer must name each of the block's {config.num_layers or 1} layers once; got {layer}"
        )

    config.checked_plan(arrays)
    arrays = config.as_run(arrays)

    def work(state_of: StateOf) -> None:
        path = writable(folder)
        # The folder itself is read once it is held. Any other source is opened before the folder
        # is made, since that may hide a Hub name.
        opened = None if _lies_in(source, path) else _opened(source, config.origin)
        blocks = opened and blocks_of(opened, layers, model_type)
        with changing(path, (CONFIG, peft_folder.SETTINGS)) as transaction:
            blocks = blocks or blocks_of(Checkpoint(path), layers, model_type)
            one = replace(config.on_one_rank(), num_layers=None, num_places=None)
            write(Destination(transaction, blocks, one), functools.lru_cache(1)(state_of))

    on_first_process(work, lambda number: _on_host(config, arrays, layers.index(number)))


def _write_adapters(into: Destination, state_of: StateOf) -> None:
    """Only the adapters, with the options that make the model's block into this one."""
    base, config, tuned = into.base, into.config, {}
    options = adapters.options_to_record(into.blocks, config)
    for block in into.blocks:
        if others := entries_that_differ(block, config, state_of(block.layer)):
            raise ValueError(
                f"the block's {', '.join(others)} and that of layer {block.layer} in {base.name} "
                "differ, so the adapters alone would not give it back. Check that `layer` names "
                "what you loaded. If you trained those weights, use save_pretrained, with "
                "merge=False to keep the adapters apart"
            )
        tuned[block.layer] = adapters.of_block(config, state_of(block.layer), options)
        base.release()
    into.adapters.write(into.transaction, tuned, base.location, base.commit)


def _write_model(into: Destination, state_of: StateOf, merge: bool, dtype: Any) -> None:
    """The source with the block in it. A copy that the folder holds already is changed."""
    transaction, base, config = into.transaction, into.base, into.config
    described = model_config.describing(into.blocks, config)
    if not into.is_source:
        into.copy_companions()

    tuned: dict[int, Any] = dict.fromkeys(block.layer for block in into.blocks)
    if config.lora_rank and not merge:
        tuned = {layer: adapters.of_block(config, state_of(layer), {}) for layer in tuned}
    into.adapters_for_a_copy().write(transaction, tuned, str(into.folder))

    dtypes = _write_shards(into, state_of, merge, dtype)
    stored = base[into.blocks[0].name_of("router")].dtype
    described = model_config.with_room_for(described, dtypes if dtype is None else {dtype}, stored)
    if described != base.config:
        transaction.write_json(CONFIG, described)
    elif not into.has_model:
        transaction.copy(base.path(CONFIG), CONFIG)


def _write_shards(into: Destination, state_of: StateOf, merge: bool, dtype: Any) -> set[np.dtype]:
    """Writes their index too. Returns the dtypes that config.json must have room for."""
    transaction, base, config = into.transaction, into.base, into.config
    places = defaultdict(list)
    for block in into.blocks:
        for place in _float_places(block, config, state_of, merge):
            places[base.file_of(place.name)].append((block.layer, place))
    dtypes, growth = set(), 0
    for file in tqdm(base.shard_files(), desc="Saving shards", unit="shard"):
        changed, notes = {}, notes_of(base, file)
        for layer, place in places[file]:
            name, old = place.name, base[place.name]
            if change := change_of(place, old, config, state_of(layer), merge, dtype):
                notes[name] = into.admit(name, change, notes.get(name))
                changed[name] = Raw.of(change.values)
                dtypes |= {change.values.dtype} if change.needs_dtype else set()
                growth += change.values.nbytes - old.nbytes
        if changed:
            tensors, metadata = base.shard(file)
            shard = Shard(tensors | changed, metadata | {NOTES: json.dumps(notes)})
            shard.write(transaction.path(file))
        elif not into.has_model:
            transaction.copy(base.path(file), file)
        base.release()
        into.source.release()
    if base.index and (growth or not into.has_model):
        index = base.read_json(base.index)
        if isinstance((sizes := index.get("metadata") or {}).get("total_size"), int):
            sizes["total_size"] += growth
        transaction.write_json(base.index, index)
    return dtypes


def _float_places(
    block: StoredBlock, config: MoEConfig, state_of: StateOf, merge: bool
) -> list[Place]:
    """Quantised tensors stay as they are, so they must hold the block's values already."""
    places = list(places_of(block, config))
    fixed = {weight: p.name for p in places if p.is_quantized for weight in p.weights}
    if not fixed:
        return places
    state = state_of(block.layer)
    changed = entries_that_differ(block, config, state)
    changed += [name for name in config.adapted if merge and state[adapter_keys(name)[1]].any()]
    if config.format and not is_as_stored(block, config):
        changed += [weight.name for weight in config.weights() if weight.format]
    if name := next((fixed[weight] for weight in changed if weight in fixed), None):
        raise ValueError(
            f"{name} of {block.checkpoint.name} is quantised, and only floats are written: give "
            "the model's unquantised checkpoint, or keep adapters apart with merge=False"
        )
    return [place for place in places if fixed.keys().isdisjoint(place.weights)]


def _lies_in(source: Source, folder: Path) -> bool:
    own = source.folder if isinstance(source, Checkpoint) else Path(source).expanduser()
    return own.is_dir() and own.resolve() == folder


def _opened(source: Source, origin: Origin) -> Checkpoint:
    """At the commit that the block came from."""
    if not isinstance(source, Checkpoint):
        is_origin = os.fspath(source) == origin.location
        return Checkpoint(source, revision=origin.commit if is_origin else None)
    if source.location == origin.location and source.commit != origin.commit:
        raise ValueError(
            f"the block came from commit {origin.commit} of {source.name}, but source is "
            f"{source.commit}: give the name as source, or open that revision"
        )
    return source


def _on_host(config: MoEConfig, arrays: Arrays, index: int) -> HostArrays:
    """One layer's state, whole, with its experts in the model's order."""

    def fetch(array: Any) -> np.ndarray:
        array = array[index] if config.num_layers else array
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    with jax.set_mesh(None):
        state = jax.tree.map(fetch, dict(arrays))
    if config.num_places:
        _, places = np.unique(state.pop("placement"), return_index=True)
        state |= {key: state[key][places] for w in config.moving_weights() for key in w.keys}
    return state
