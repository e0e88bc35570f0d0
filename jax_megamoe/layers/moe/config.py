"""An MoE block's options, and the state that they imply."""

import math
import numbers
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, P
from jax.nn.initializers import ones, zeros
from jax.typing import DTypeLike

from jax_megamoe import SwiGLU
from jax_megamoe.layers.base import LayerConfig, check_compute_dtype, lecun_normal
from jax_megamoe.layers.mesh import as_entry
from jax_megamoe.layers.moe.origin import Origin
from jax_megamoe.layers.moe.splitting import check_splitting
from jax_megamoe.layers.state import Initializer, Weight, check_sizes
from jax_megamoe.moe.activations import Activation
from jax_megamoe.moe.experts import MATRICES
from jax_megamoe.moe.routing import ONE_CHOICE, Score, check_choice, check_score
from jax_megamoe.runtime.axes import Axes, as_axes

NORMS = ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")


@dataclass(unsafe_hash=True)
class MoEConfig(LayerConfig):
    """Everything about an MoE block but its arrays. `LayerConfig` has the general options.

    Attributes:
        activation: as in `mega_moe`.
        score, renormalize, scale, num_groups, top_groups, group_best, choose_by: as in `route`.
            With `top_k=1`, `renormalize` must be given.
        use_bias: the routed experts' projections have biases.
        use_router_bias: the logits have a bias.
        use_choice_bias: keep `route`'s `choice_bias`, which gradients do not train.
        hash_vocab_size: take ids from a table with a row per token id, not from the scores.
        shared_intermediate: the width of a shared expert; 0 for none.
        use_shared_bias: the shared experts' projections have biases.
        compute_dtype: of the rows, as in `mega_moe`. Float experts stay trainable in any.
        router_init: for the router's `(hidden, num_experts)` kernel.
        router_dtype: of the router's parameters. None is `param_dtype`.
        logit_scale: multiplies the logits.
        logit_cap: they then become `cap * tanh(logits / cap)`.
        sparsemixer_eps: weigh by `sparsemixer` with this margin, not by the scores.
        use_expert_scale: a learned factor for each expert multiplies its weight.
        use_global_scale: one learned factor multiplies all weights.
        identity_experts: further choices of the router, which return their input.
        weigh_inputs: a weight multiplies its expert's input, not its result.
        gated: False for experts that are `down(activation(up(x)))`.
        latent: routed experts work on this many features, between two projections.
        use_latent_bias: those projections have biases.
        num_shared: how many shared experts there are.
        shared_activation: None is `activation`.
        shared_weighting: "sigmoid" weighs shared experts by a router of their own. With "joint"
            the router scores them too, and they are renormalised with the chosen experts.
        shared_scale: multiplies the shared experts' results.
        use_output_bias: the result has a bias.
        norms: the places, of those in `NORMS`, that have an RMS norm with a learned scale.
        norm_eps: of those norms.
        lora_rank: of the adapters on the routed experts' matrices; 0 for none.
        lora_alpha: their update is scaled by `lora_alpha / lora_rank`. None is `lora_rank`.
        lora_matrices: those of "gate", "up" and "down" that have adapters. None is all.
        tensor_axis: the mesh axis or axes that split every expert's intermediate.
        fsdp_axis: those that split float experts' other side. Each call gathers it.
        num_layers: stacks this many blocks, of which a call's `layer` picks one.
        origin: the checkpoint that `from_pretrained` read, for the checks of a save.
    """

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    _: KW_ONLY
    activation: Activation = SwiGLU()  # noqa: RUF009
    score: Score = "softmax"
    renormalize: bool | None = None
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
    router_init: Initializer = lecun_normal
    router_dtype: DTypeLike | None = None
    group_best: int = 2
    choose_by: Literal["scores", "logits"] = "scores"
    logit_scale: float = 1.0
    logit_cap: float | None = None
    sparsemixer_eps: float | None = None
    use_expert_scale: bool = False
    use_global_scale: bool = False
    identity_experts: int = 0
    weigh_inputs: bool = False
    gated: bool = True
    latent: int | None = None
    use_latent_bias: bool = False
    num_shared: int = 1
    shared_activation: Activation | None = None
    shared_weighting: Literal["sigmoid", "joint"] | None = None
    shared_scale: float = 1.0
    use_output_bias: bool = False
    norms: tuple[str, ...] = ()
    norm_eps: float = 1e-6
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_matrices: tuple[str, ...] | None = None
    tensor_axis: Hashable | None = None
    fsdp_axis: Hashable | None = None
    num_layers: int | None = None
    origin: Origin = Origin()  # noqa: RUF009

    def __post_init__(self) -> None:
        # A lone weight, divided by itself, would leave the router without a gradient.
        is_lone = self.top_k == 1 and self.shared_weighting != "joint"
        if self.renormalize is None and (self.sparsemixer_eps is not None or not is_lone):
            object.__setattr__(self, "renormalize", self.sparsemixer_eps is None)

    @property
    def tensor_axes(self) -> Axes:
        return as_axes(self.tensor_axis, "tensor_axis")

    @property
    def fsdp_axes(self) -> Axes:
        return as_axes(self.fsdp_axis, "fsdp_axis")

    @property
    def axes(self) -> Axes:
        """The mesh axes that split the experts. Beside another way to split there is no default."""
        return as_axes(self.axis_name) if self.tensor_axes or self.fsdp_axes else super().axes

    @property
    def state_axes(self) -> Axes:
        return self.axes + self.tensor_axes + self.fsdp_axes

    @property
    def matrices(self) -> tuple[str, ...]:
        """The names of an expert's matrices."""
        return MATRICES if self.gated else MATRICES[1:]

    @property
    def adapted(self) -> tuple[str, ...]:
        """The names of the routed matrices that have adapters."""
        chosen = (self.lora_matrices or self.matrices) if self.lora_rank else ()
        return tuple(name for name in self.matrices if name in chosen)

    @property
    def lora_scale(self) -> float:
        return 1.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank

    @property
    def num_choices(self) -> int:
        """How many ids the router chooses from."""
        return self.num_experts + self.identity_experts

    @property
    def routed_features(self) -> int:
        """The width of a routed expert's input and result."""
        return self.latent or self.hidden

    def check(self) -> None:
        super().check()
        required = ("hidden", "intermediate", "num_experts", "num_shared")
        sizes = {name: getattr(self, name) for name in required}
        for name in ("shared_intermediate", "identity_experts", "lora_rank"):
            sizes[name] = getattr(self, name) or 1
        for name in ("hash_vocab_size", "latent", "num_layers"):
            sizes[name] = 1 if getattr(self, name) is None else getattr(self, name)
        check_sizes(**sizes)
        check_compute_dtype(self.compute_dtype, self.format)
        self._check_router()
        self._check_parts()
        self.check_kernels()
        check_splitting(self)

    def _check_router(self) -> None:
        check_score(self.score)
        groups = self.num_groups, self.top_groups, self.group_best
        check_choice(self.num_choices, self.top_k, *groups, self.choose_by)
        if self.renormalize is None:
            raise ValueError(ONE_CHOICE)
        if self.logit_cap is not None and not _is_number(self.logit_cap, above=0):
            raise ValueError(f"logit_cap must be None or above 0; got {self.logit_cap!r}")
        if (eps := self.sparsemixer_eps) is None:
            return
        if not (eps == 0 or _is_number(eps, above=0)):
            raise ValueError(f"sparsemixer_eps must be None or at least 0; got {eps!r}")
        chooses = self.use_choice_bias or self.hash_vocab_size or self.num_groups > 1
        weighs = self.renormalize or self.score != "softmax" or self.shared_weighting == "joint"
        if chooses or weighs:
            raise ValueError(
                "sparsemixer_eps chooses and weighs by the logits alone, so it excludes "
                "use_choice_bias, hash_vocab_size, num_groups, score, renormalize and "
                "shared_weighting='joint'"
            )

    def _check_parts(self) -> None:
        if self.shared_weighting not in (None, "sigmoid", "joint"):
            raise ValueError(
                "shared_weighting must be None, 'sigmoid' or 'joint'; "
                f"got {self.shared_weighting!r}"
            )
        if not isinstance(self.norms, tuple) or not set(self.norms) <= set(NORMS):
            raise ValueError(f"norms must be a tuple of some of {NORMS}; got {self.norms!r}")
        if not _is_number(self.norm_eps, above=0):  # A token with no expert has a result of zeros.
            raise ValueError(f"norm_eps must be above 0; got {self.norm_eps!r}")
        has_shared = self.shared_weighting or self.shared_norms or self.num_shared > 1
        if has_shared and not self.shared_intermediate:
            raise ValueError(
                "num_shared, shared_weighting and the shared experts' norms need a "
                "shared_intermediate above 0"
            )
        if self.use_latent_bias and not self.latent:
            raise ValueError("use_latent_bias needs latent, the width between the projections")
        if self.lora_alpha is not None and not (self.lora_rank and _is_number(self.lora_alpha, 0)):
            raise ValueError(
                "lora_alpha must be None, or above 0 beside a lora_rank; "
                f"got {self.lora_alpha!r} with lora_rank={self.lora_rank}"
            )
        if (chosen := self.lora_matrices) is not None and not (
            isinstance(chosen, tuple) and self.adapted and set(chosen) == set(self.adapted)
        ):
            raise ValueError(
                f"lora_matrices must be None, or a tuple of some of {self.matrices} beside a "
                f"lora_rank; got {chosen!r} with lora_rank={self.lora_rank}"
            )
        if not self.gated and isinstance(self.activation, SwiGLU):
            raise ValueError("gated=False needs an activation of one argument, such as ReLU2()")

    @property
    def shared_norms(self) -> bool:
        return "shared_input" in self.norms or "shared_output" in self.norms

    def optional(self) -> dict[str, Any]:
        switches = [name for name in vars(self) if name.startswith("use_") or name == "gated"]
        sizes = ("hash_vocab_size", "shared_intermediate", "latent", "lora_rank")
        others = {"shared_weighting": "sigmoid", "norms": NORMS, "lora_matrices": None}
        return dict.fromkeys(switches, True) | dict.fromkeys(sizes, 1) | others

    def weights(self) -> list[Weight]:
        weights = self.router_weights()
        routed = self.num_experts, self.routed_features, self.intermediate
        weights += self._expert_weights("", *routed, self.use_bias)
        if self.shared_intermediate:
            shared = self.num_shared, self.hidden, self.shared_intermediate
            weights += self._expert_weights("shared_", *shared, self.use_shared_bias)
        weights += self.outer_weights() + self.adapter_weights()
        return [w.in_layers(self.num_layers) for w in weights] if self.num_layers else weights

    def router_weights(self) -> list[Weight]:
        """What decides the experts and their weights."""
        count, dtype = self.num_choices, self.router_dtype or self.param_dtype
        scored = count + self.num_shared * (self.shared_weighting == "joint")
        shape = (self.hidden, scored)
        weights = [_replicated("router", shape, dtype, self.router_init, annotated=True)]
        if self.use_router_bias:
            weights += [_replicated("router_bias", (scored,), dtype, zeros)]
        if self.use_choice_bias:
            weights += [_replicated("choice_bias", (count,), jnp.float32, zeros, trainable=False)]
        if self.hash_vocab_size:
            shape, init = (self.hash_vocab_size, self.top_k), partial(_round_robin, count)
            weights += [_replicated("hash_table", shape, jnp.int32, init, trainable=False)]
        if "router" in self.norms:
            weights += [_replicated("router_norm", (self.hidden,), dtype, ones)]
        if self.use_expert_scale:
            weights += [_replicated("expert_scale", (count,), dtype, ones)]
        if self.use_global_scale:
            weights += [_replicated("global_scale", (1,), dtype, ones)]
        if self.shared_weighting == "sigmoid":
            shape = (self.hidden, self.num_shared)
            weights += [_replicated("shared_router", shape, dtype, self.router_init)]
        return weights

    def outer_weights(self) -> list[Weight]:
        """The projections, norms and bias around the experts."""
        hidden, dtype = self.hidden, self.param_dtype
        weights = []
        if latent := self.latent:
            for name, shape in [("to_latent", (hidden, latent)), ("from_latent", (latent, hidden))]:
                weights += [_replicated(name, shape, dtype, self.kernel_init)]
                if self.use_latent_bias:
                    weights += [_replicated(f"{name}_bias", shape[1:], dtype, self.bias_init)]
        if self.use_output_bias:
            weights += [_replicated("output_bias", (hidden,), dtype, self.bias_init)]
        places = (place for place in NORMS if place in self.norms and place != "router")
        return weights + [_replicated(f"{place}_norm", (hidden,), dtype, ones) for place in places]

    def adapter_weights(self) -> list[Weight]:
        """`a` and `b` of each routed matrix, in float32, where small updates are not lost."""
        count, rank, tensor = self.num_experts, self.lora_rank, as_entry(self.tensor_axes)
        factor = partial(Weight, dtype=jnp.float32, transposed=True, adapter=True)
        weights = []
        for name in self.adapted:
            outputs, inputs = _sides(name, self.intermediate, self.routed_features)
            by_outputs, by_inputs = _sides(name, tensor, None)
            a, b = adapter_keys(name)
            weights += [
                factor(
                    a, (count, rank, inputs), spec=P(self.split, None, by_inputs), init=lecun_normal
                ),
                factor(b, (count, outputs, rank), spec=P(self.split, by_outputs, None), init=zeros),
            ]
        return weights

    def _expert_weights(
        self, prefix: str, count: int, features: int, width: int, biased: bool
    ) -> list[Weight]:
        routed = not prefix
        split, tensor = self.split if routed else None, as_entry(self.tensor_axes)
        weight = partial(Weight, dtype=self.param_dtype, annotated=routed)
        weights = []
        for name in self.matrices:
            format, shape = self.format_of(prefix + name), (count, *_sides(name, width, features))
            spec = P(split, *_sides(name, tensor, None if format else as_entry(self.fsdp_axes)))
            kernel = weight(prefix + name, shape, spec=spec, init=self.kernel_init, transposed=True)
            weights.append(kernel.quantized(format))
            if biased:
                spec = P(split, _sides(name, tensor, None)[0])
                weights += [
                    weight(f"{kernel.name}_bias", shape[:2], spec=spec, init=self.bias_init)
                ]
        return weights


def adapter_keys(matrix: str) -> tuple[str, str]:
    """Those of a matrix's `a` and `b` in the state."""
    return f"{matrix}_lora_a", f"{matrix}_lora_b"


def _sides(matrix: str, intermediate: Any, features: Any) -> tuple[Any, Any]:
    """What belongs to an expert's two widths, in a matrix's order of `(out, in)`."""
    return (features, intermediate) if matrix == "down" else (intermediate, features)


def _replicated(name: str, shape: tuple, dtype: Any, init: Any, **options: Any) -> Weight:
    return Weight(name, shape, dtype, P(*[None] * len(shape)), init, **options)


def _is_number(value: Any, above: float) -> bool:
    return isinstance(value, numbers.Real) and above < float(value) < math.inf


def _round_robin(num_experts: int, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return jnp.arange(shape[0] * shape[1], dtype=dtype).reshape(shape) % num_experts
