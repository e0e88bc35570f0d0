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
    """State that is saved but not trained: quantised matrices, choice bias, hash table."""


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
        """Converts the matrices to what `quantize=format` holds, from floats or another format."""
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

    Its options are keywords. They are listed here with their defaults, and `block.config` has their
    values.

    **Dtypes and formats**

    - `dtype=None`: the dtype of the computation and the result. `None` promotes the input with the
      float matrices, as flax does. With `quantize`, it is the input's dtype.
    - `param_dtype=float32`: the dtype of the trainable parameters. Adapters are always float32.
    - `quantize=False`: keeps the matrices frozen in a format, such as `"fp8"`, `"mxfp4"`, `"int4"`
      or `"int8"`. `True` is `"fp8"`. A tuple of `(matrix, format)` pairs quantises only those,
      and must name all of an expert's matrices or none.
    - `compute_dtype=None`: what the inputs of the products are rounded to, as in `mega_moe`. Float
      matrices are rounded to it in each call, and stay trainable.
    - `kernel_init=lecun_normal()`, `bias_init=zeros`: the initialisers. `kernel_init` sees one
      matrix at a time, as `(in, out)`. The layer does not keep its initialisers.

    **Devices**

    - `mesh=None`: with a mesh, the layer shards its state and calls `shard_map` itself.
    - `axis_name=None`: the axis or axes that split the routed experts. They are axes of `mesh`, or
      else of the caller's `shard_map`. The default is the mesh's only axis, unless one of the next
      two options is given.
    - `tensor_axis=None`: the axis or axes that split each expert's intermediate width.
    - `fsdp_axis=None`: the axis or axes that split the hidden width of float experts.
    - `workspace=None`: a `PeerWorkspace` for the same mesh, and for all or the last of the axes in
      `axis_name`. Ranks that hold the same tokens split them along the workspace's axes, so its
      `max_tokens` must hold one rank's share, rounded up.
    - `exchange=None`, `implementation=None`: as in `mega_moe`. They change no state.
    - `num_places=None`: the length of the placement, which `place` sets.
    - `num_layers=None`: stacks this many blocks, of which a call's `layer` picks one.

    **The router**, which always computes in float32

    - `score`, `renormalize`, `scale`, `num_groups`, `top_groups`, `group_best`, `choose_by`: as in
      `route`. With `top_k=1`, `renormalize` must be given.
    - `router_init=lecun_normal()`, `router_dtype=param_dtype`: for the router's parameters.
    - `use_router_bias=False`: adds a bias to the logits.
    - `use_choice_bias=False`: keeps a `choice_bias` for `route`. Gradients do not train it.
    - `logit_scale=1.0`, `logit_cap=None`: the logits are multiplied by the scale, and then become
      `cap * tanh(logits / cap)`.
    - `hash_vocab_size=None`: takes each token's experts from a table with this many rows, which the
      call's `token_ids` index. A token outside the table gets ids of -1 and weights of 0.
    - `sparsemixer_eps=None`: weighs each choice by a softmax over the remaining experts whose
      logits are within a relative `2 * eps` of it. Gradients follow that formula, with no sampling.
    - `use_expert_scale=False`, `use_global_scale=False`: multiplies the routing weights by a
      learned factor for each expert, or by one for all.
    - `identity_experts=0`: adds choices that return their input, with ids from `num_experts` on.

    **Routed experts**

    - `activation=SwiGLU()`: as in `mega_moe`. It is not state, so it may not hold an `nnx.Param`.
    - `gated=True`: `False` makes each expert `down(activation(up(x)))`, for use with `ReLU2()`.
    - `use_bias=False`: gives each matrix a bias.
    - `weigh_inputs=False`: a routing weight multiplies its expert's input instead of its result.
    - `latent=None`, `use_latent_bias=False`: the experts work on this many features, between two
      float projections, which may have biases.
    - `lora_rank=0`, `lora_alpha=lora_rank`: adds LoRA adapters, scaled by `lora_alpha / lora_rank`.
    - `lora_matrices=None`: adapts only some of the matrices, such as `("up", "down")`.

    **Shared experts**, which every token passes through

    - `shared_intermediate=0`, `num_shared=1`: the width of one, and how many there are.
    - `shared_weighting=None`: with `"sigmoid"`, a router of their own weighs them. With `"joint"`,
      the block's router scores them too, and they are renormalised with the chosen experts.
    - `shared_scale=1.0`: multiplies their results.
    - `shared_activation=activation`, `use_shared_bias=False`: as for the routed experts.

    They run in the routed experts' call of `mega_moe`. They need a second call if the block has
    `latent`, `weigh_inputs`, two activations, or a norm on either kind of experts.

    **Around the experts**

    - `norms=()`, `norm_eps=1e-6`: adds RMS norms with a learned scale, at any of `"router"`,
      `"routed_input"`, `"routed_output"`, `"shared_input"`, `"shared_output"` and `"output"`.
    - `use_output_bias=False`: adds a bias to the result.

    Args:
        hidden: the number of features of a token.
        intermediate: the width of one routed expert.
        num_experts: the number of routed experts, over all ranks.
        top_k: the number of experts that each token takes.
        rngs: draws the parameters.
        **options: any of those above.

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

        It takes the arguments of `checkpoints.load_moe`, with `rngs` to draw new adapters. Call it
        outside `jit`.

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
        """Writes a PEFT folder, for `from_pretrained(source, layer, adapters=path)`.

        The arguments are those of `checkpoints.save_adapters`.
        """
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
        """Converts the matrices to what `quantize=format` holds, from floats or another format."""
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
        """Runs the block, and returns an array of the shape of `x`.

        Args:
            x: the tokens, `[..., hidden]`.
            token_ids: `[...]`, needed by hash-routed layers and ignored by others.
            return_routing: returns a pair of the result and the `Routing`.
            layer: which of a stacked block's layers to run. It may be traced, and then wraps if it
                is negative, and is clamped.
            mask: `[...]`, false or 0 for padding. Whatever such a token holds, it gets ids of -1,
                and zeros for its result, weights and logits.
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

    Its options are keywords. They are listed here with their defaults.

    - `scatter_axis=None`: `None` sums by all-reduce. A token axis sums by reduce-scatter along that
      axis, unless the ranks do not divide the tokens there.
    - `mesh=None`, `axis_name=None`: as in `MoE`, but the axis splits the input features. Each rank
      must hold whole blocks of scales: a multiple of 128 features with an FP8 kernel or an 8-bit
      `compute_dtype`, and of 32 with `"int4"` or `"mxfp4"`.
    - `workspace=None`, `wire_dtype=None`, `implementation=None`: as in `matmul_all_reduce`.
    - `compute_dtype=None`: as in `matmul`. With an FP8 kernel, the default is `float8_e4m3fn`.
    - `dtype`, `param_dtype`, `quantize`, `kernel_init`, `bias_init`: as in `MoE`.
    - `use_bias`, `preferred_element_type`, `promote_dtype`: as in `nnx.Linear`.
    - `precision=None`: accepted for compatibility. The product always has the highest precision.

    Args:
        in_features: the number of input features, over all ranks.
        out_features: the number of features of the result.
        rngs: draws the parameters.
        kernel_metadata: as in `nnx.Linear`.
        bias_metadata: as in `nnx.Linear`.
        **options: any of those above.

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
