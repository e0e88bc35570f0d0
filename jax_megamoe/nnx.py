"""Layers for `flax.nnx`. Needs `jax_megamoe[flax]`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from flax import errors, nnx
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_megamoe.layers.base import LayerConfig, Quantize, how_to_set
from jax_megamoe.layers.interception import check_not_intercepted
from jax_megamoe.layers.linear import LinearConfig, apply_linear
from jax_megamoe.layers.moe import MoEConfig, Routing, apply_moe, experts_of
from jax_megamoe.layers.moe.moving import in_model_order, placed_again
from jax_megamoe.layers.moe.places import PLACED
from jax_megamoe.layers.moe.updating import updated_moe
from jax_megamoe.layers.state import Arrays, Weight, fetch
from jax_megamoe.layers.updating import updated
from jax_megamoe.quant import dequantize

if TYPE_CHECKING:
    from jax_megamoe.checkpoints import Checkpoint

__all__ = ["Constant", "MoE", "Routing", "RowParallelLinear"]

Path: TypeAlias = str | os.PathLike
Source: TypeAlias = "Path | Checkpoint"
Layers: TypeAlias = int | Sequence[int]

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class Constant(nnx.Variable):
    """State that is saved but not trained: quantised kernels, choice bias, hash table."""


class _Layer(nnx.Module):
    """Keeps each array of a layer as an attribute, under its name in the saved state."""

    config: Any

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses an option that would be kept as an attribute, where nothing reads it."""
        options = vars(self.config) if hasattr(self, "config") else {}
        if name == "config":
            value.check()
            _check_no_params(value)
        elif name in options and value is not options[name] and value != options[name]:
            raise AttributeError(f"setting {name} would have no effect: {how_to_set(name)}")
        super().__setattr__(name, value)

    def quantize(self, format: Quantize = "fp8") -> None:
        """Converts the kernels to what `quantize=format` holds, from floats or another format."""
        arrays, before = self._arrays(), self.config.weights()
        self.config = replace(self.config, quantize=True if format == "fp8" else format)
        after = {weight.name: weight for weight in self.config.weights()}
        for old in before:
            if old.format == (new := after.get(old.name, old)).format:
                continue
            values = dequantize(fetch(arrays, old.name)) if old.format else arrays[old.name]
            values = values if old.transposed == new.transposed else values.T
            encoded = new.encode(values) if new.format else values.astype(new.dtype)
            for key in old.keys:
                del arrays[key]  # so that the device holds only one kernel twice
                delattr(self, key)
            self._keep(new, new.entries(encoded, self.config.mesh))

    def update_from(self, source: Self) -> None:
        """Takes all the weights of a layer of the same model, such as a trainer's floats.

        This layer keeps its formats, dtypes, devices and placement, so nothing compiles again. The
        source's adapters are merged, unless this layer has its own. After an error it is as it was.
        Call it outside `jit`, in every process.

        Example:
            >>> server = MoE(128, 64, 8, 2, quantize="int4", rngs=nnx.Rngs(0))
            >>> server.update_from(MoE(128, 64, 8, 2, rngs=nnx.Rngs(1)))
        """
        kind = MoE if isinstance(self, MoE) else RowParallelLinear
        if not isinstance(source, kind):
            raise TypeError(f"source must be a {kind.__name__}; got {type(source).__name__}")
        update: Any = updated_moe if kind is MoE else updated
        arrays = update(self.config, self._arrays(), source.config, source._arrays())
        for key, array in arrays.items():
            getattr(self, key).set_value(array)

    def _initialize(
        self, config: LayerConfig, rngs: nnx.Rngs, **metadata: Mapping[str, Any]
    ) -> None:
        self.config = config.without_initializers()
        for weight in config.weights():
            given = {**(weight.annotation(_unbox) or {}), **metadata.get(weight.name, {})}
            self._keep(weight, config.draw(weight, rngs.params(), _unbox), given)

    def _keep(self, weight: Weight, arrays: Arrays, given: Mapping = _NO_METADATA) -> None:
        kind = nnx.LoRAParam if weight.adapter else nnx.Param if weight.trainable else Constant
        for key, spec in weight.specs.items():
            setattr(self, key, kind(arrays[key], **self._metadata(spec, given)))

    def _metadata(self, spec: PartitionSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        metadata = dict(given)
        has_own = {"out_sharding", "sharding_names", "sharding"} & set(given)
        if self.config.state_axes and not has_own:
            # The arrays are in place already, and flax could not place them without a mesh.
            metadata |= dict(out_sharding=tuple(spec), mesh=self.config.mesh, eager_sharding=False)
        elif given and self.config.mesh is not None and given.get("mesh") is None:
            metadata["mesh"] = self.config.mesh
        return metadata

    def _arrays(self) -> Arrays:
        # `nnx.update` adds the entries that it does not find.
        held = {key: entry for key, entry in vars(self).items() if hasattr(entry, "shape")}
        self.config.check_keys(held)
        if missing := [key for key in self.config.specs() if key not in held]:
            raise ValueError(
                f"the layer lacks {missing}, which its options call for: make a new layer with "
                "those options, and copy this one's state into it with nnx.update"
            )
        return {key: held[key][...] for key in self.config.specs()}

    def _arrays_to_run(self) -> Arrays:
        check_not_intercepted(arrays := self._arrays(), errors.TraceContextError)
        return arrays


class MoE(_Layer):
    """A mixture-of-experts block: router, routed experts and shared experts.

    Args:
        hidden: features of a token.
        intermediate: width of one routed expert.
        num_experts: routed experts, over all ranks.
        top_k: experts per token.
        rngs: draws the parameters.
        **options: those of `MoEConfig`, such as `quantize`, `mesh`, `axis_name`, `workspace` and
            `implementation`. docs/guides/layers.md lists them.

    Example:
        >>> block = MoE(128, 256, 8, 2, quantize=True, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((3, 5, 128))).shape
        (3, 5, 128)
    """

    config: MoEConfig

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self._initialize(MoEConfig(hidden, intermediate, num_experts, top_k, **options), rngs)

    @classmethod
    def from_pretrained(
        cls,
        repo_or_folder: Source,
        layer: Layers,
        *,
        quantize: bool | str = "stored",
        dtype: Any = None,
        model_type: str | None = None,
        **options: Any,
    ) -> Self:
        """One layer's block, or a stack of several, from a Hugging Face checkpoint.

        `checkpoints.load_moe` has the details. `rngs` draws new adapters.

        Example:
            >>> block = MoE.from_pretrained("Qwen/Qwen3-30B-A3B", 5, mesh=mesh, axis_name="ep")
        """
        from jax_megamoe.checkpoints import load_moe  # an extra of its own

        if (rngs := options.pop("rngs", None)) is not None and options.get("lora_rank"):
            options["key"] = rngs.params()
        config, arrays = load_moe(
            repo_or_folder, layer, quantize=quantize, dtype=dtype, model_type=model_type, **options
        )
        block = nnx.eval_shape(lambda: cls(**vars(config), rngs=nnx.Rngs(0)))
        for weight in block.config.weights():
            block._keep(weight, arrays)
        return block

    def save_pretrained(self, folder: Path, source: Source, layer: Layers, **options: Any) -> None:
        """Writes a copy of `source` with this block in it. `checkpoints.save_moe` has the details.

        Example:
            >>> block.save_pretrained("tuned", "Qwen/Qwen3-30B-A3B", range(48))
        """
        from jax_megamoe.checkpoints import save_moe

        save_moe(folder, self.config, self._arrays(), source, layer, **options)

    def save_adapters(self, path: Path, source: Source, layer: Layers, **options: Any) -> None:
        """Writes a PEFT folder, for `from_pretrained(source, layer, adapters=path)`."""
        from jax_megamoe.checkpoints import save_adapters

        save_adapters(path, self.config, self._arrays(), source, layer, **options)

    def place(self, placement: ArrayLike | None) -> None:
        """Moves the routed experts, with their biases and adapters, to the places of a plan.

        The layer stays the same model, and is saved as that. After the first plan, another of the
        same length compiles nothing. Call it outside `jit`, in every process.

        Args:
            placement: `[places]` from `place_experts`, or `[layers, places]` for a stack. None
                brings back the model's order, which training the experts or their adapters needs.

        Example:
            >>> block = MoE(128, 64, 8, 2, mesh=mesh, axis_name="ep", rngs=nnx.Rngs(0))
            >>> _, routing = block(jnp.ones((8, 128)), return_routing=True)
            >>> counts = mm.expert_counts(routing.topk_ids, 8)
            >>> block.place(mm.place_experts(counts, mesh.shape["ep"], spare=1))
        """
        self._become(*placed_again(self.config, self._arrays(), placement))

    def quantize(self, format: Quantize = "fp8") -> None:
        """Converts the kernels to what `quantize=format` holds, from floats or another format."""
        plan, before = self.config.checked_plan(self._arrays()), self.config.plan_weights()
        super().quantize(format)
        for weight in before:  # Which echoes the plan has depends on what is trainable.
            delattr(self, weight.name)
        entries = self.config.plan_entries(plan)
        for weight in self.config.weights():
            if weight.name in entries:
                self._keep(weight, entries)

    def _become(self, config: MoEConfig, arrays: Arrays) -> None:
        """A variable that keeps its key is set in place. One that changes it keeps its metadata."""
        held = {key: getattr(self, key) for key in self.config.specs()}
        renamed = {key.removeprefix(PLACED): variable for key, variable in held.items()}
        for key in held.keys() - arrays.keys():
            delattr(self, key)
        self.config = config
        for weight in config.weights():
            for key in weight.keys:
                if key in held:
                    held[key].set_value(arrays[key])
                elif (variable := renamed.get(key.removeprefix(PLACED))) is not None:
                    setattr(self, key, variable.copy(arrays[key]))
                else:
                    self._keep(weight, arrays)

    @property
    def experts(self) -> Any:
        """The routed experts in the model's order, as `mega_moe` takes them."""
        return experts_of(in_model_order(self.config, self._arrays(), self.config.routed_weights()))

    @property
    def shared(self) -> Any:
        """The shared experts, as `mega_moe` takes them, or None."""
        return experts_of(self._arrays(), "shared_")

    @property
    def lora(self) -> Any:
        """The adapters in the model's order, as `mega_moe` takes them, or None."""
        arrays = in_model_order(self.config, self._arrays(), self.config.adapter_weights())
        return self.config.lora_of(arrays)

    def __call__(
        self,
        x: Array,
        token_ids: Array | None = None,
        return_routing: bool = False,
        *,
        layer: Any = None,
        mask: Array | None = None,
        topk_ids: Array | None = None,
    ) -> Any:
        """`[..., hidden]` to the same shape; with `return_routing`, that and the `Routing`.

        Args:
            token_ids: `[...]`, needed by hash-routed layers and ignored by others.
            layer: which of a stacked block's layers to run. It may be traced.
            mask: `[...]`, false for padding, which gets zeros and ids of -1.
            topk_ids: `[..., top_k]`, a recorded `Routing.topk_ids`, to replay in place of a choice.
        """
        y, routing = apply_moe(
            self.config,
            self._arrays_to_run(),
            x,
            token_ids,
            layer=layer,
            mask=mask,
            topk_ids=topk_ids,
        )
        return (y, routing) if return_routing else y


class RowParallelLinear(_Layer):
    """`nnx.Linear` with its input features split between ranks, fused with the sum over them.

    Args:
        in_features: over all ranks.
        out_features: of the result.
        rngs: draws the parameters.
        kernel_metadata, bias_metadata: as in `nnx.Linear`.
        **options: those of `LinearConfig`, such as `use_bias`, `scatter_axis`, `quantize`, `mesh`,
            `axis_name`, `workspace` and `implementation`. docs/guides/layers.md lists them.

    Example:
        >>> layer = RowParallelLinear(512, 128, mesh=mesh, axis_name="tp", rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((3, 512))).shape
        (3, 128)
    """

    config: LinearConfig

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        **options: Any,
    ) -> None:
        config = LinearConfig(in_features, out_features, **options)
        self._initialize(config, rngs, kernel=kernel_metadata, bias=bias_metadata)

    def __call__(self, x: Array, *, residual: Array | None = None) -> Array:
        """`[..., in_features]` to `[..., out_features]`, plus a `residual` of that shape."""
        return apply_linear(self.config, self._arrays_to_run(), x, residual)


def _check_no_params(config: LayerConfig) -> None:
    """A config is static, so a parameter inside its activation would never be trained."""
    for name, function in vars(config).items():
        parts = [function, *(getattr(function, p, None) for p in ("func", "args", "keywords"))]
        parts += [getattr(part, "__self__", None) for part in parts]  # of a bound method
        nodes = nnx.iter_graph(parts) if callable(function) else ()
        if any(isinstance(node, nnx.Param) for _, node in nodes):
            raise TypeError(
                f"{name} holds an nnx.Param, which this layer would not train. Call mega_moe with "
                "activation=jax.tree_util.Partial(function, param[...]), or pass a plain function."
            )


def _unbox(value: Any) -> tuple[Array, Any]:
    if isinstance(value, nnx.VariableMetadata):
        return value.raw_value, value.metadata
    return value, None
