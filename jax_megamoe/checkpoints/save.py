"""The way back: a block as safetensors, under the names of the checkpoint that it came from."""

import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from huggingface_hub.utils import tqdm
from jax.experimental import multihost_utils

from jax_megamoe.checkpoints import adapters, tensors
from jax_megamoe.checkpoints.block import StoredBlock, as_layers, locate
from jax_megamoe.checkpoints.families import find_family
from jax_megamoe.checkpoints.schemes import FLOATS
from jax_megamoe.checkpoints.shards import INDEX, SINGLE_FILE, Checkpoint
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.layers.base import LayerConfig
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays

Source = str | os.PathLike | Checkpoint

# What transformers reads beside the weights, where a model has it.
_COMPANIONS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "merges.txt", "added_tokens.json", "chat_template.jinja"),
)
# The options that say how a block is held and run, and not what model it is.
_OF_THE_RUN = {
    *(option.name for option in fields(LayerConfig)),
    *("compute_dtype", "router_init", "router_dtype", "tensor_axis", "fsdp_axis"),
    *("lora_rank", "lora_alpha"),
}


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

    Every process must call it, and the first one writes. `MoE.save_pretrained` is built on this.

    Args:
        folder: for the copy. It may be `source` itself, so that several blocks can be saved.
        config, arrays: the block, as from `load_moe`. Quantised experts are written as floats.
        source: a Hub name, a folder or a `Checkpoint`, in which the block's tensors are floats.
        layer: the block's layer in it, or those of a stack.
        merge: adds the adapters to the matrices. Otherwise they get a file of their own in
            `folder`, as from `save_adapters`.
        dtype: of the block's float tensors. By default each keeps the checkpoint's.
        model_type: as in `load_moe`.

    Example:
        >>> save_moe("tuned", *load_moe(name, range(24), quantize=False), name, range(24))
    """
    if dtype is not None and np.dtype(dtype) not in FLOATS:
        raise ValueError(f"dtype must be None or a float of 16 bits or more; got {np.dtype(dtype)}")
    blocks, folder = _blocks(config, source, layer, model_type), Path(folder).expanduser()
    checkpoint, one = blocks[0].checkpoint, replace(config, num_layers=None)
    writers: dict[str, list[int]] = defaultdict(list)
    for index, block in enumerate(blocks):
        for file in {checkpoint.file_of(name) for name in tensors.names_of(block, one)}:
            writers[file].append(index)
        _warn_of_other_options(block, one)
    files = sorted({checkpoint.file_of(name) for name in checkpoint.names()})
    _check_files(files, folder, checkpoint)

    for file in tqdm(files, desc="Saving shards", unit="shard"):
        changed: HostArrays = {}
        for index in writers[file]:
            state = _on_host(config, arrays, index)
            changed |= tensors.tensors_of(blocks[index], one, state, file, merge=merge, dtype=dtype)
        if changed:
            names = (name for name in checkpoint.names() if checkpoint.file_of(name) == file)
            _write(folder / file, {name: checkpoint[name] for name in names} | changed, format="pt")
        else:
            _copy(checkpoint, file, folder)
        checkpoint.release()
    for file in filter(checkpoint.has_file, _COMPANIONS + (INDEX,) * (files != [SINGLE_FILE])):
        _copy(checkpoint, file, folder)
    if config.lora_rank and not merge:
        save_adapters(folder, config, arrays, checkpoint, layer, model_type=model_type)


def save_adapters(
    path: str | os.PathLike,
    config: MoEConfig,
    arrays: Arrays,
    source: Source,
    layer: int | Sequence[int],
    *,
    model_type: str | None = None,
) -> None:
    """Writes only a block's adapters, for `load_moe(source, layer, adapters=path)`.

    `path` is a file, or an existing folder for "adapters.safetensors". The rest is as in
    `save_moe`, but `source` may be quantised.
    """
    if not config.lora_rank:
        raise ValueError("the block has no adapters to save: its lora_rank is 0")
    weights = config.adapter_weights()
    found: HostArrays = {}
    for index, block in enumerate(_blocks(config, source, layer, model_type)):
        state = _on_host(config, {weight.name: arrays[weight.name] for weight in weights}, index)
        found |= {adapters.tensor_name(block, weight): state[weight.name] for weight in weights}
    _write(adapters.file_at(path), found, **adapters.metadata_of(config))


def _blocks(
    config: MoEConfig, source: Source, layer: Any, model_type: str | None
) -> list[StoredBlock]:
    layers, _ = as_layers(layer)
    if len(set(layers)) != len(layers) or len(layers) != (config.num_layers or 1):
        raise ValueError(
            f"layer must name each of the block's {config.num_layers or 1} layers once; got {layer}"
        )
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    family = find_family(checkpoint.config, checkpoint.name, model_type)
    return [locate(checkpoint, family, index) for index in layers]


def _warn_of_other_options(block: StoredBlock, config: MoEConfig) -> None:
    try:
        described = block.describe()
    except ValueError:  # it loads only with options that settle its keys, as this block has
        return
    options = (name for name in vars(config) if name not in _OF_THE_RUN)
    if others := [n for n in options if getattr(config, n) != getattr(described, n)]:
        warnings.warn(
            f"the block differs from config.json of {block.checkpoint.name} in "
            f"{', '.join(others)}, and that file is copied as it is: edit the copy to match",
            stacklevel=3,
        )


def _check_files(files: list[str], folder: Path, checkpoint: Checkpoint) -> None:
    if outside := [f for f in files if Path(f).is_absolute() or ".." in Path(f).parts]:
        raise ValueError(f"{INDEX} of {checkpoint.name} names {outside[0]}, outside its folder")
    if files != [SINGLE_FILE] and (folder / SINGLE_FILE).exists():
        raise FileExistsError(f"{folder / SINGLE_FILE} would be read in place of the new shards")


def _on_host(config: MoEConfig, arrays: Arrays, index: int) -> HostArrays:
    """One layer's state, whole."""

    def fetch(array: Any) -> np.ndarray:
        array = array[index] if config.num_layers else array
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(fetch, arrays)


def _write(path: Path, found: HostArrays, **metadata: str) -> None:
    if jax.process_index() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The old file may be mapped, or be all that there is of the model.
        unfinished = path.with_name(f"{path.name}.part")
        in_order = {name: np.asarray(tensor, order="C") for name, tensor in found.items()}
        safetensors.numpy.save_file(in_order, unfinished, metadata)
        unfinished.replace(path)


def _copy(checkpoint: Checkpoint, file: str, folder: Path) -> None:
    target = folder / file
    if jax.process_index() == 0 and not (
        target.exists() and target.samefile(checkpoint.path(file))
    ):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # it may be a link to another model's file
        shutil.copyfile(checkpoint.path(file), target)
