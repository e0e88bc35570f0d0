"""MoE blocks of a checkpoint, as the config and the arrays of a layer."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_megamoe.checkpoints import stacking
from jax_megamoe.checkpoints.adapters import AdapterFile, new_adapters
from jax_megamoe.checkpoints.block import StoredBlock, as_layers, locate
from jax_megamoe.checkpoints.families import find_family
from jax_megamoe.checkpoints.schemes import check_shape
from jax_megamoe.checkpoints.shards import Checkpoint
from jax_megamoe.checkpoints.weights import STORED, Bank, ExpertReader, HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays, Weight


def load_moe(
    repo_or_folder: str | os.PathLike | Checkpoint,
    layer: int | Sequence[int],
    *,
    quantize: bool | str = True,
    dtype: Any = None,
    param_dtype: Any = None,
    revision: str | None = None,
    model_type: str | None = None,
    adapters: str | os.PathLike | None = None,
    key: jax.Array | None = None,
    **options: Any,
) -> tuple[MoEConfig, Arrays]:
    """Reads an MoE block, or a stack of them, without flax. `MoE.from_pretrained` is built on this.

    Only the shards that hold the block are fetched, and with a `mesh` each process reads only the
    experts of its own devices.

    Args:
        repo_or_folder: a Hub name, a folder, or an open `Checkpoint`.
        layer: counted from 0, as in the tensors' names. A sequence of layers gives a stack.
        quantize: the experts' format: "fp8" or True, "mxfp4", "int4", "int8", or False for floats.
            Where the checkpoint holds that format, its codes are kept. "stored" keeps whatever it
            holds, and the config's `quantize` then names that.
        dtype: of the computation and, unless `param_dtype` is given, of the float weights.
        param_dtype: of the float weights. With neither dtype, it is the widest that they are
            stored in, and dequantised ones count as float32. A router that is stored in a finer
            dtype keeps it, unless `router_dtype` is given.
        revision: a branch, tag or commit on the Hub.
        model_type: one of `FAMILIES`, in place of the one that config.json names.
        adapters: a file from `save_adapters`, which also sets `lora_rank` and `lora_alpha`.
        key: draws new adapters, with `lora_rank`. By default each layer has a fixed one.
        **options: any other keyword of `MoEConfig`, such as `mesh` and `axis_name`.

    Returns:
        The config, and the arrays by their names in the layer's state.

    Example:
        >>> config, arrays = load_moe("ibm-granite/granite-3.1-1b-a400m-instruct", 12)
        >>> experts_of(arrays).gate.qvalue.shape
        (32, 512, 1024)
    """
    checkpoint = repo_or_folder
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint, revision=revision)
    if isinstance(quantize, tuple):
        raise ValueError(
            f"quantize must be one format for all experts, or {STORED!r}; got {quantize}"
        )
    if options.pop("num_layers", None) is not None:
        raise TypeError("num_layers follows from layer: pass a sequence, such as range(24)")
    layers, num_layers = as_layers(layer)
    family = find_family(checkpoint.config, checkpoint.name, model_type)
    blocks = [locate(checkpoint, family, index) for index in layers]
    saved = None if adapters is None else AdapterFile(adapters)
    options = (options if saved is None else saved.with_options(options)) | {"dtype": dtype}
    configs = [b.describe(quantize=quantize != STORED and quantize, **options) for b in blocks]
    for block, config in zip(blocks, configs, strict=True):
        stacking.check_alike(blocks[0], configs[0], block, config)
        if saved is not None:
            saved.check(block, config)
    param_dtype = dtype if param_dtype is None else param_dtype

    def load(block: StoredBlock) -> tuple[MoEConfig, Arrays]:
        config, arrays = _load_block(block, configs[0], quantize == STORED, param_dtype)
        if saved is None:
            return config, arrays | new_adapters(config, block.layer, key)
        return config, arrays | _placed(config, saved.read(block, config))

    return load(blocks[0]) if num_layers is None else stacking.load_stack(blocks, load)


def _load_block(
    block: StoredBlock, config: MoEConfig, keep_stored: bool, param_dtype: Any
) -> tuple[MoEConfig, Arrays]:
    """All of its state but the adapters, and the config with what only the tensors can tell."""
    checkpoint = block.checkpoint
    reader = ExpertReader(checkpoint, config.format, param_dtype)
    if keep_stored:
        config = _as_stored(config, block, reader)
    # Each process converts its own experts, which must not become a computation of the whole mesh.
    with jax.set_mesh(None):
        arrays = _placed(config, _read_unrouted(config, block, reader))
        arrays |= _load_routed(config, block.routed(config), reader)
    if reader.rounded:
        warnings.warn(
            f"{reader.rounded[0]}: FP4 groups in one 128 x 128 block have exponents more "
            "than 14 apart, so the smallest were rounded in FP8; quantize=False keeps them exact, "
            "and so does quantize='mxfp4'",
            stacklevel=4,
        )
    if unused := block.unused_tensors():
        warnings.warn(
            f"{checkpoint.name} has tensors that this layer does not use, so its results may "
            f"differ from the model's: {', '.join(unused)}",
            stacklevel=4,
        )
    config = _with_dtypes(config, arrays, param_dtype)
    for weight in config.weights():
        if weight.trainable and not weight.adapter:
            arrays[weight.name] = arrays[weight.name].astype(weight.dtype)
    return config, arrays


def _as_stored(config: MoEConfig, block: StoredBlock, reader: ExpertReader) -> MoEConfig:
    """The config with the checkpoint's own formats, as an expert of this process shows them."""
    samples = [(block.routed(config), min(experts.start for experts in _holders(config)))]
    if config.shared_intermediate:
        samples.append((block.shared(config), 0))
    config = replace(config, quantize=reader.keep_stored(samples))
    config.check()
    return config


def _holders(config: MoEConfig) -> dict[range, list[jax.Device]]:
    """The runs of experts that this process reads, each with its devices on the mesh."""
    every_expert = range(config.num_experts)
    if config.mesh is None:
        return {every_expert: []}
    by_expert = NamedSharding(config.mesh, jax.P(config.split))
    holders = defaultdict(list)
    for device, index in by_expert.addressable_devices_indices_map((len(every_expert),)).items():
        holders[every_expert[index[0]] if index else every_expert].append(device)
    return holders


def _with_dtypes(config: MoEConfig, arrays: Arrays, param_dtype: Any) -> MoEConfig:
    """Settles the parameters' dtypes. A rounded router would send some tokens to other experts."""

    def widest(weights: list[Weight]) -> np.dtype:
        floats = (weight for weight in weights if weight.trainable and not weight.adapter)
        return jnp.result_type(*(arrays[weight.name] for weight in floats))

    param_dtype = jnp.result_type(param_dtype or widest(config.weights()))
    router_dtype, stored = config.router_dtype, widest(config.router_weights())
    if router_dtype is None and jnp.finfo(stored).nmant > jnp.finfo(param_dtype).nmant:
        router_dtype = stored
    return replace(config, param_dtype=param_dtype, router_dtype=router_dtype)


def _read_unrouted(config: MoEConfig, block: StoredBlock, reader: ExpertReader) -> HostArrays:
    arrays = {weight.name: _read(block, weight) for weight in config.router_weights()}
    arrays |= {weight.name: _read(block, weight, reader) for weight in config.outer_weights()}
    if config.shared_intermediate:
        arrays |= reader.read(block.shared(config), range(config.num_shared))
    return arrays


def _placed(config: MoEConfig, arrays: HostArrays) -> Arrays:
    if config.mesh is None:
        return jax.device_put(arrays)
    shardings = {key: NamedSharding(config.mesh, spec) for key, spec in config.specs().items()}
    return {
        key: jax.make_array_from_callback(array.shape, shardings[key], array.__getitem__)
        for key, array in arrays.items()
    }


def _load_routed(config: MoEConfig, bank: Bank, reader: ExpertReader) -> Arrays:
    if config.mesh is None:
        return jax.device_put(reader.read(bank, range(config.num_experts)))

    shardings = {key: NamedSharding(config.mesh, spec) for key, spec in config.specs().items()}
    shards: dict[str, list[jax.Array]] = defaultdict(list)
    shapes = {}
    for experts, devices in _holders(config).items():  # the host holds one rank's at a time
        for key, array in reader.read(bank, experts).items():
            shapes[key] = (config.num_experts, *array.shape[1:])
            index = shardings[key].devices_indices_map(shapes[key])
            shards[key] += [jax.device_put(array[:, *index[d][1:]], d) for d in devices]
    return {
        key: jax.make_array_from_single_device_arrays(shapes[key], shardings[key], parts)
        for key, parts in shards.items()
    }


def _read(block: StoredBlock, weight: Weight, reader: ExpertReader | None = None) -> np.ndarray:
    """An entry of the state other than the experts'. With a `reader`, a kernel may be quantised."""
    name, is_kernel = block.name_of(weight.name), weight.trainable and len(weight.shape) == 2
    shape = weight.shape[::-1] if is_kernel else weight.shape
    if is_kernel and reader:
        tensor = reader.read_floats(name.removesuffix(".weight"), (shape[0], shape[1]))
    else:
        tensor = block.checkpoint[name]
        tensor = tensor[0] if tensor.shape == (1, *shape) else tensor
        check_shape(name, tensor, shape)
    if weight.trainable and (tensor.itemsize < 2 or not jnp.issubdtype(tensor.dtype, jnp.floating)):
        raise ValueError(f"{name} is {tensor.dtype}; it must be unquantised")
    dtype = jnp.result_type(tensor) if weight.trainable else weight.dtype
    # A copy, since on a CPU JAX may go on using the memory.
    return np.array(tensor.T if is_kernel else tensor, dtype, order="C")
