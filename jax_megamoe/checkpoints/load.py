"""One MoE block of a checkpoint, as the config and the arrays of a layer."""

import operator
import os
import re
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_megamoe.checkpoints import families, layouts
from jax_megamoe.checkpoints.layouts import Layout
from jax_megamoe.checkpoints.schemes import check_shape, find
from jax_megamoe.checkpoints.shards import Checkpoint
from jax_megamoe.checkpoints.weights import Bank, ExpertReader, HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays

# The kernels scale each token themselves, and a packed weight's shape follows from config.json.
_NEEDLESS = re.compile(r"(input|output|activation)_(scale|zero_point)$|weight_shape$")


def load_moe(
    repo_or_folder: str | os.PathLike | Checkpoint,
    layer: int,
    *,
    quantize: bool | str = True,
    dtype: Any = None,
    param_dtype: Any = None,
    revision: str | None = None,
    **options: Any,
) -> tuple[MoEConfig, Arrays]:
    """Reads one layer's MoE block, without flax. `MoE.from_pretrained` is built on this.

    Only the shards that hold the block are fetched, and with a `mesh` each process reads only the
    experts of its own devices.

    Args:
        repo_or_folder: a Hub name, a folder, or an open `Checkpoint`.
        layer: counted from 0, as in the tensors' names.
        quantize: the experts' format: "fp8" or True, "mxfp4", "int4", "int8", or False for floats.
            Where the checkpoint holds that format, its codes are kept.
        dtype: of the computation and, unless `param_dtype` is given, of the float weights.
        param_dtype: of the float weights. With neither dtype, it is the widest that they are
            stored in, and dequantised ones count as float32.
        revision: a branch, tag or commit on the Hub.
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
    param_dtype = dtype if param_dtype is None else param_dtype
    block = _Block(checkpoint, layer, param_dtype, quantize=quantize, dtype=dtype, **options)
    # Each process converts its own experts, which must not become a computation of the whole mesh.
    with jax.set_mesh(None):
        arrays = _load_replicated(block) | _load_routed(block)
    if block.reader.rounded:
        warnings.warn(
            f"{block.reader.rounded[0]}: FP4 groups in one 128 x 128 block have exponents more "
            "than 14 apart, so the smallest were rounded in FP8; quantize=False keeps them exact, "
            "and so does quantize='mxfp4'",
            stacklevel=2,
        )
    if unused := block.unused_tensors():
        warnings.warn(
            f"{checkpoint.name} has tensors that this layer does not use, so its results may "
            f"differ from the model's: {', '.join(unused)}",
            stacklevel=2,
        )
    trainable = [weight.name for weight in block.config.weights() if weight.trainable]
    param_dtype = jnp.result_type(*(arrays[name] for name in trainable))
    arrays |= {name: arrays[name].astype(param_dtype) for name in trainable}
    return replace(block.config, param_dtype=param_dtype), arrays


def _load_replicated(block: "_Block") -> Arrays:
    config = block.config
    arrays = block.read_router()
    if config.shared_intermediate:
        arrays |= block.reader.read(block.shared, [0])
    if config.mesh is None:
        return jax.device_put(arrays)
    shardings = {key: NamedSharding(config.mesh, spec) for key, spec in config.specs().items()}
    return {
        key: jax.make_array_from_callback(array.shape, shardings[key], array.__getitem__)
        for key, array in arrays.items()
    }


def _load_routed(block: "_Block") -> Arrays:
    config = block.config
    every_expert = range(config.num_experts)
    if config.mesh is None:
        return jax.device_put(block.reader.read(block.routed, every_expert))

    by_expert = NamedSharding(config.mesh, jax.P(config.split))
    holders = defaultdict(list)
    for device, index in by_expert.addressable_devices_indices_map((len(every_expert),)).items():
        holders[every_expert[index[0]] if index else every_expert].append(device)
    shards: dict[str, list[jax.Array]] = defaultdict(list)
    for experts, devices in holders.items():  # the host holds one rank's experts at a time
        for key, array in block.reader.read(block.routed, experts).items():
            shards[key] += [jax.device_put(array, device) for device in devices]
    specs = config.specs()
    return {
        key: jax.make_array_from_single_device_arrays(
            (config.num_experts, *parts[0].shape[1:]), NamedSharding(config.mesh, specs[key]), parts
        )
        for key, parts in shards.items()
    }


class _Block:
    """Finds one block's tensors and reads them into host memory, under the layer's names."""

    def __init__(
        self, checkpoint: Checkpoint, layer: int, param_dtype: Any, **options: Any
    ) -> None:
        self._checkpoint, self._param_dtype = checkpoint, param_dtype
        self._family, described = families.describe(checkpoint.config, checkpoint.name)
        self._prefix, self._router = _locate(checkpoint, layer)
        if (table := f"{self._router}.{families.HASH_TABLE}") in checkpoint:
            described |= {"hash_vocab_size": len(checkpoint[table]), "use_choice_bias": False}
        self.config = MoEConfig(**described | options)
        self.config.check()
        self.reader = ExpertReader(checkpoint, self.config.format, param_dtype)

    def read_router(self) -> HostArrays:
        config, count = self.config, self.config.num_experts
        kernel = self._tensor(self._router, (".weight",), (count, config.hidden))
        if kernel.dtype.itemsize < 2:
            raise ValueError(f"{self._router}.weight is {kernel.dtype}; it must be unquantised")
        arrays = {"router": self._float(kernel.T)}
        if config.use_router_bias:
            arrays["router_bias"] = self._float(self._tensor(self._router, (".bias",), (count,)))
        if config.use_choice_bias:
            bias = self._tensor(f"{self._router}.", families.CHOICE_BIASES, (count,))
            arrays["choice_bias"] = bias.astype(np.float32)
        if config.hash_vocab_size:
            shape = (config.hash_vocab_size, config.top_k)
            table = self._tensor(f"{self._router}.", (families.HASH_TABLE,), shape)
            arrays["hash_table"] = table.astype(np.int32)
        return {key: np.array(array, order="C") for key, array in arrays.items()}

    @property
    def routed(self) -> Bank:
        config, odd = self.config, self._family.interleaved
        stacks = layouts.stacks(transposed=odd, interleaved=odd)
        granite = layouts.fused("", "input_linear", "output_linear", stacked=True)
        placed = self._placed(*layouts.PER_EXPERT, stacks, granite)
        return Bank(
            "", placed, config.num_experts, config.hidden, config.intermediate, config.use_bias
        )

    @property
    def shared(self) -> Bank:
        config, placed = self.config, self._placed(*layouts.linears("shared_experts."))
        width = config.shared_intermediate
        return Bank("shared_", placed, 1, config.hidden, width, config.use_shared_bias)

    def unused_tensors(self) -> list[str]:
        """What was not read. One expert stands for all, since a process reads only its own."""
        kinds: dict[str, bool] = defaultdict(bool)
        for name in self._checkpoint.names(self._prefix):
            kinds[re.sub(r"experts\.\d+", "experts.*", name)] |= self._checkpoint.was_read(name)
        return [kind for kind, read in kinds.items() if not read and not _NEEDLESS.search(kind)]

    def _placed(self, *choices: Layout) -> list[Layout]:
        return [tuple(replace(s, stem=self._prefix + s.stem) for s in layout) for layout in choices]

    def _float(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self._param_dtype or jnp.result_type(array), copy=False)

    def _tensor(self, stem: str, suffixes: tuple[str, ...], shape: tuple) -> np.ndarray:
        name = find(self._checkpoint, stem, suffixes) or stem + suffixes[0]
        check_shape(name, tensor := self._checkpoint[name], shape)
        return tensor


def _locate(checkpoint: Checkpoint, layer: int) -> tuple[str, str]:
    """What the names of a layer's MoE tensors start with, and those of its router's."""
    if isinstance(layer, bool) or not hasattr(layer, "__index__"):
        raise TypeError(f"layer must be an int; got {layer!r}")
    prefixes = [
        f"{model}layers.{operator.index(layer)}.{block}."
        for model in families.MODEL_PREFIXES
        for block in families.BLOCKS
    ]
    for prefix in prefixes:
        for router in families.ROUTERS:
            if f"{prefix}{router}.weight" in checkpoint:
                return prefix, prefix + router
    for prefix in prefixes:
        if dense := find(checkpoint, prefix, ("gate_proj.weight", "w1.weight")):
            raise ValueError(
                f"layer {layer} of {checkpoint.name} is dense: it has {dense} and no router"
            )
    raise ValueError(
        f"{checkpoint.name} has no router for layer {layer}, such as {prefixes[0]}gate.weight; "
        f"its config.json has num_hidden_layers={checkpoint.config.get('num_hidden_layers')}, "
        "counted from 0"
    )
