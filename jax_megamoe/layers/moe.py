"""The mixture-of-experts block: a router, routed experts and shared experts."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import lecun_normal, zeros
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe import Experts, SwiGLU, mega_moe
from jax_megamoe.layers.base import (
    LayerConfig,
    check_compute_dtype,
    check_input,
    own_part,
    run_on_ranks,
    shard_like,
    token_axes,
)
from jax_megamoe.layers.state import Arrays, Initializer, Weight, check_sizes, fetch
from jax_megamoe.moe.activations import Activation
from jax_megamoe.moe.experts import BIASES, MATRICES
from jax_megamoe.moe.formats import FLOATS
from jax_megamoe.moe.routing import Score, check_choice, check_score, route, weigh
from jax_megamoe.runtime.axes import Axes


class Routing(NamedTuple):
    """What the router decided: int32 ids and f32 weights `[..., K]`, and f32 logits `[..., E]`."""

    topk_ids: Array
    topk_weights: Array
    logits: Array


@dataclass(unsafe_hash=True)
class MoEConfig(LayerConfig):
    """Everything about an MoE block but its arrays. `LayerConfig` has the general options.

    Attributes:
        activation: `SwiGLU`, `GeGLU` or `SiTU`, for routed and shared experts.
        score, renormalize, scale, num_groups, top_groups: as in `route`.
        use_bias: the routed experts' projections have biases.
        use_router_bias: the logits have a bias.
        use_choice_bias: keep `route`'s `choice_bias`, which gradients do not train.
        hash_vocab_size: take ids from a table with a row per token id, not from the scores.
        shared_intermediate: the width of a shared expert; 0 for none.
        use_shared_bias: the shared expert's projections have biases.
        compute_dtype: of the rows, as in `mega_moe`. Float experts stay trainable in any.
        router_init: for the router's `(hidden, num_experts)` kernel.
    """

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    _: KW_ONLY
    activation: Activation = SwiGLU()  # noqa: RUF009
    score: Score = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int | None = None
    use_bias: bool = False
    use_router_bias: bool = False
    use_choice_bias: bool = False
    hash_vocab_size: int | None = None
    shared_intermediate: int = 0
    use_shared_bias: bool = False
    compute_dtype: DTypeLike | None = None
    router_init: Initializer = lecun_normal()  # noqa: RUF009

    def check(self) -> None:
        super().check()
        check_sizes(
            hidden=self.hidden, intermediate=self.intermediate, num_experts=self.num_experts
        )
        if self.shared_intermediate:
            check_sizes(shared_intermediate=self.shared_intermediate)
        if self.hash_vocab_size is not None:
            check_sizes(hash_vocab_size=self.hash_vocab_size)
        check_compute_dtype(self.compute_dtype, self.format)
        check_score(self.score)
        check_choice(self.num_experts, self.top_k, self.num_groups, self.top_groups)
        if self.num_experts % (ranks := self.num_ranks()):
            raise ValueError(
                f"num_experts={self.num_experts} must be a multiple of the {ranks} ranks "
                f"along {self.split!r}"
            )

    def weights(self) -> list[Weight]:
        weights = self._router_weights()
        weights += self._expert_weights("", self.num_experts, self.intermediate, self.use_bias)
        if width := self.shared_intermediate:
            weights += self._expert_weights("shared_", 1, width, self.use_shared_bias)
        return weights

    def _router_weights(self) -> list[Weight]:
        def replicated(name: str, shape: tuple, dtype: Any, init: Any, **options: Any) -> Weight:
            return Weight(name, shape, dtype, PartitionSpec(*[None] * len(shape)), init, **options)

        count, dtype = self.num_experts, self.param_dtype
        shape = (self.hidden, count)
        weights = [replicated("router", shape, dtype, self.router_init, annotated=True)]
        if self.use_router_bias:
            weights += [replicated("router_bias", (count,), dtype, zeros)]
        if self.use_choice_bias:
            weights += [replicated("choice_bias", (count,), jnp.float32, zeros, trainable=False)]
        if self.hash_vocab_size:
            shape, init = (self.hash_vocab_size, self.top_k), partial(_round_robin, count)
            weights += [replicated("hash_table", shape, jnp.int32, init, trainable=False)]
        return weights

    def _expert_weights(self, prefix: str, count: int, width: int, biased: bool) -> list[Weight]:
        routed = not prefix
        split = self.split if routed else None
        weight = partial(Weight, dtype=self.param_dtype, annotated=routed)
        matrix = partial(weight, spec=PartitionSpec(split, None, None), init=self.kernel_init)
        bias = partial(weight, spec=PartitionSpec(split, None), init=self.bias_init)
        weights = []
        for name in MATRICES:
            shape = (count, self.hidden, width) if name == "down" else (count, width, self.hidden)
            kernel = matrix(prefix + name, shape, transposed=True)
            weights.append(kernel.quantized(self.format) if self.format else kernel)
            if biased:
                weights.append(bias(f"{prefix}{name}_bias", shape[:2]))
        return weights


def experts_of(arrays: Mapping[str, Array], prefix: str = "") -> Any:
    """The routed `Experts` of a block's state; with `prefix="shared_"`, the shared or None."""
    fields = [fetch(arrays, prefix + name) for name in MATRICES + BIASES]
    return None if fields[0] is None else Experts(*fields)


def apply_moe(
    config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None = None
) -> tuple[Array, Routing]:
    """The block's result for `x` of shape `[..., hidden]`, and its routing."""
    config.check_state(arrays)
    check_input(x, "hidden", config.hidden)
    token_ids = _as_token_ids(token_ids, x) if config.hash_vocab_size else None
    y, routing = _apply(config, arrays, x, token_ids)
    return y if config.mesh is None else shard_like(y, x, config.mesh), routing


@partial(jax.jit, static_argnums=0)
def _apply(
    config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None
) -> tuple[Array, Routing]:
    if (mesh := config.mesh) is None:
        return _apply_on_rank(config, (), arrays, x, token_ids)

    other_axes = tuple(axis for axis in mesh.axis_names if axis not in config.axes)
    layout = token_axes(x, mesh, other_axes + config.axes)
    unsplit = tuple(axis for axis in config.axes if not any(axis in axes for axes in layout))
    if unsplit == config.axes and config.workspace is None:
        unsplit = ()  # every rank has every token, so one psum is all the communication needed
    tokens = PartitionSpec(*layout)
    return run_on_ranks(
        partial(_apply_on_rank, config, unsplit),
        mesh,
        (arrays, x, token_ids),
        (config.specs(), tokens, None if token_ids is None else tokens),
        tokens,
    )


def _apply_on_rank(
    config: MoEConfig, unsplit: Axes, arrays: Arrays, x: Array, token_ids: Array | None
) -> tuple[Array, Routing]:
    routing = _route(config, arrays, x, token_ids)
    experts, shared = experts_of(arrays), experts_of(arrays, "shared_")
    dtype = config.dtype or (x.dtype if config.quantize else jnp.result_type(x, experts.gate))
    if not config.quantize and config.compute_dtype is None:
        experts, shared = jax.tree.map(partial(_cast, dtype=dtype), (experts, shared))
    run = partial(
        mega_moe,
        experts=experts,
        shared=shared,
        activation=config.activation,
        compute_dtype=config.compute_dtype,
        axis_name=config.split,
        num_experts=config.num_experts,
        workspace=config.workspace,
        implementation=config.implementation,
    )
    inputs = x.astype(dtype), routing.topk_ids, routing.topk_weights
    if not unsplit:
        return run(*inputs), routing
    fills = (0, -1, 0)  # mega_moe skips the padding for its ids
    y = run(*(_own_rows(a, unsplit, fill) for a, fill in zip(inputs, fills, strict=True)))
    y = lax.all_gather(y, unsplit, tiled=True, to="invarying")
    return y[: x.size // config.hidden].reshape(x.shape), routing


def _cast(weight: Array, dtype: DTypeLike) -> Array:
    """Float32 rows take narrower weights as they are, so those need no widened copy."""
    return (
        weight
        if jnp.dtype(dtype) == jnp.float32 and weight.dtype in FLOATS
        else weight.astype(dtype)
    )


def _route(config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None) -> Routing:
    kernel = arrays["router"].astype(jnp.float32)
    logits = jnp.matmul(x.astype(jnp.float32), kernel, precision=lax.Precision.HIGHEST)
    if config.use_router_bias:
        logits += lax.broadcast_to_rank(arrays["router_bias"].astype(jnp.float32), logits.ndim)
    scoring: dict[str, Any] = dict(
        score=config.score, renormalize=config.renormalize, scale=config.scale
    )
    if token_ids is None:
        bias = arrays.get("choice_bias")
        groups: dict[str, Any] = dict(num_groups=config.num_groups, top_groups=config.top_groups)
        return Routing(*route(logits, config.top_k, choice_bias=bias, **groups, **scoring), logits)
    rows = arrays["hash_table"].at[token_ids]
    topk_ids = rows.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return Routing(topk_ids, weigh(logits, topk_ids, **scoring), logits)


def _own_rows(array: Array, axes: Axes, fill: int) -> Array:
    """This rank's share of tokens that all ranks along `axes` hold, padded to an even split."""
    rows = array.reshape(-1, array.shape[-1])
    padding = -len(rows) % lax.axis_size(axes)
    return own_part(jnp.pad(rows, ((0, padding), (0, 0)), constant_values=fill), axes)


def _as_token_ids(token_ids: Array | None, x: Array) -> Array:
    if token_ids is None:
        raise ValueError(
            f"this layer is hash-routed, so it needs token_ids of shape {x.shape[:-1]}"
        )
    token_ids = jnp.asarray(token_ids)
    if not jnp.issubdtype(token_ids.dtype, jnp.integer):
        raise TypeError(f"token_ids must be an integer array; got {token_ids.dtype}")
    if token_ids.shape != x.shape[:-1]:
        raise ValueError(
            f"token_ids has shape {token_ids.shape}; x of shape {x.shape} needs {x.shape[:-1]}"
        )
    return token_ids


def _round_robin(num_experts: int, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return jnp.arange(shape[0] * shape[1], dtype=dtype).reshape(shape) % num_experts
