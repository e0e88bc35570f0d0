"""The way back: a block in a copy of its checkpoint, or its adapters in PEFT's folder."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_megamoe.checkpoints import destination, peft_folder
from jax_megamoe.checkpoints.block import as_layers, locate
from jax_megamoe.checkpoints.checkpoint import CONFIG, Checkpoint
from jax_megamoe.checkpoints.families import find_family
from jax_megamoe.checkpoints.processes import on_first_process
from jax_megamoe.checkpoints.schemes import FLOATS
from jax_megamoe.checkpoints.transaction import changing
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.checkpoints.writing import Save
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.origin import Origin
from jax_megamoe.layers.state import Arrays

Source = str | os.PathLike | Checkpoint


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

    Args:
        folder: for the copy. It may be `source` itself, or hold an earlier copy of it, whose other
            blocks stay.
        config, arrays: the block, as from `load_moe`. Quantised experts are written as floats.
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
    write = functools.partial(Save.write_model, merge=merge, dtype=dtype)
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
    _run(Save.write_adapters, path, config, arrays, source, layer, model_type)


def _run(
    write: Callable[[Save], None],
    folder: str | os.PathLike,
    config: MoEConfig,
    arrays: Arrays,
    source: Source,
    layer: Any,
    model_type: str | None,
) -> None:
    layers, _ = as_layers(layer)
    if len(set(layers)) != len(layers) or len(layers) != (config.num_layers or 1):
        raise ValueError(
            f"layer must name each of the block's {config.num_layers or 1} layers once; got {layer}"
        )

    def work(state_of: Callable[[int], HostArrays]) -> None:
        path = destination.writable(folder)
        with changing(path, (CONFIG, peft_folder.CONFIG)) as transaction:
            checkpoint = _opened(source, path, config.origin)
            family = find_family(checkpoint.config, checkpoint.name, model_type)
            blocks = [locate(checkpoint, family, index) for index in layers]
            one = replace(config, num_layers=None, mesh=None, workspace=None)
            write(Save(transaction, blocks, one, functools.lru_cache(1)(state_of)))

    on_first_process(work, functools.partial(_on_host, config, arrays))


def _opened(source: Source, folder: Path, origin: Origin) -> Checkpoint:
    """At the commit that the block came from. The folder itself is read as it is now."""
    if not isinstance(source, Checkpoint):
        is_origin = os.fspath(source) == origin.location
        return Checkpoint(source, revision=origin.commit if is_origin else None)
    if source.location == origin.location and source.commit != origin.commit:
        raise ValueError(
            f"the block came from commit {origin.commit} of {source.name}, but source is "
            f"{source.commit}: give the name as source, or open that revision"
        )
    return Checkpoint(folder) if source.folder == folder else source


def _on_host(config: MoEConfig, arrays: Arrays, index: int) -> HostArrays:
    """One layer's state, whole."""

    def fetch(array: Any) -> np.ndarray:
        array = array[index] if config.num_layers else array
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    with jax.set_mesh(None):
        return jax.tree.map(fetch, dict(arrays))
