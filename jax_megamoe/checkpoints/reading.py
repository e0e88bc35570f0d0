"""One block's state, read from its checkpoint onto the devices that hold it."""

import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.schemes import check_shape
from jax_megamoe.checkpoints.weights import Bank, CannotKeepError, ExpertReader, HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays, Weight


def read_block(block: StoredBlock, config: MoEConfig, dtype: Any, keep: bool) -> Arrays:
    """All of its state but the adapters. `dtype` and `keep` are as in `ExpertReader`."""
    reader = ExpertReader(block.checkpoint, config.format_of, dtype, keep)
    # Each process converts its own experts, which must not become a computation of the whole mesh.
    with jax.set_mesh(None):
        arrays = placed(config, _read_unrouted(config, block, reader))
        arrays |= _read_routed(config, block.routed(config), reader)
    _check_all_was_read(block, reader)
    return arrays


def as_stored(block: StoredBlock, config: MoEConfig) -> MoEConfig:
    """The config with the checkpoint's own formats, as an expert of this process shows them."""
    samples = [(block.routed(config), min(experts.start for experts in _holders(config)))]
    if config.shared_intermediate:
        samples.append((block.shared(config), 0))
    with jax.set_mesh(None):
        formats = ExpertReader(block.checkpoint, config.format_of).stored_formats(samples)
    config = replace(config, quantize=formats)
    try:
        config.check()
    except ValueError as error:  # such as a mesh that would cut through their scales' blocks
        raise CannotKeepError(str(error)) from error
    return config


def is_as_stored(block: StoredBlock, config: MoEConfig) -> bool:
    """Whether `config` has the formats that loading gives by default."""
    try:
        stored = as_stored(block, config)
    except CannotKeepError:
        stored = replace(config, quantize=False)
    return [w.format for w in stored.weights()] == [w.format for w in config.weights()]


def entries_that_differ(block: StoredBlock, config: MoEConfig, state: HostArrays) -> list[str]:
    """The weights of one layer's `state` that loading it in its formats would not give back."""
    reader = ExpertReader(block.checkpoint, config.format_of)

    def unlike(found: HostArrays, part: slice) -> set[str]:
        def as_bytes(key: str, array: np.ndarray) -> bytes:
            return array.astype(state[key].dtype, copy=False).tobytes()

        return {k for k, a in found.items() if as_bytes(k, a) != as_bytes(k, state[k][part])}

    with jax.set_mesh(None):
        keys = unlike(_read_unrouted(config, block, reader), slice(None))
        for e in range(config.num_experts):
            keys |= unlike(reader.read(block.routed(config), [e]), slice(e, e + 1))
    return [weight.name for weight in config.weights() if keys.intersection(weight.keys)]


def placed(config: MoEConfig, arrays: HostArrays) -> Arrays:
    if config.mesh is None:
        return jax.device_put(arrays)
    shardings = {key: NamedSharding(config.mesh, spec) for key, spec in config.specs().items()}
    return {
        key: jax.make_array_from_callback(array.shape, shardings[key], array.__getitem__)
        for key, array in arrays.items()
    }


def _check_all_was_read(block: StoredBlock, reader: ExpertReader) -> None:
    name = block.checkpoint.name
    if not reader.declarations.is_uncompressed and (ignored := block.ignored_parts()):
        raise ValueError(
            f"{name} has {ignored[0]}, which has no place in the form that its matrix is stored "
            "in. If that matrix holds codes as floats, store them in their own type; if it is "
            "right without that tensor, remove the tensor"
        )
    if reader.rounded:
        warnings.warn(
            f"{reader.rounded[0]}: FP4 groups in one 128 x 128 block have exponents more "
            "than 14 apart, so the smallest were rounded in FP8; quantize=False keeps them exact, "
            "and so does quantize='mxfp4'",
            stacklevel=2,
        )
    if unused := block.unused_tensors():
        warnings.warn(
            f"{name} has tensors that this layer does not use, so its results may "
            f"differ from the model's: {', '.join(unused)}",
            stacklevel=2,
        )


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


def _read_unrouted(config: MoEConfig, block: StoredBlock, reader: ExpertReader) -> HostArrays:
    arrays = {weight.name: _read(block, weight) for weight in config.router_weights()}
    arrays |= {weight.name: _read(block, weight, reader) for weight in config.outer_weights()}
    if config.shared_intermediate:
        arrays |= reader.read(block.shared(config), range(config.num_shared))
    return arrays


def _read_routed(config: MoEConfig, bank: Bank, reader: ExpertReader) -> Arrays:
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

    def whole(key: str, parts: list[jax.Array]) -> jax.Array:
        if len({part.dtype for part in parts}) > 1:  # floats, of which some ranks' are wider
            parts = [part.astype(jnp.float32) for part in parts]
        return jax.make_array_from_single_device_arrays(shapes[key], shardings[key], parts)

    return {key: whole(key, parts) for key, parts in shards.items()}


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
