"""An MoE block's options, and the state that they imply."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import lecun_normal, ones, zeros
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe import SwiGLU
from jax_megamoe.layers.base import LayerConfig, check_compute_dtype
from jax_megamoe.layers.state import Initializer, Weight, check_sizes
from jax_megamoe.moe.activations import Activation
from jax_megamoe.moe.experts import MATRICES
from jax_megamoe.moe.routing import Score, check_choice, check_score

NORMS = ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")


@dataclass(unsafe_hash=True)
class MoEConfig(LayerConfig):
    """Everything about an MoE block but its arrays. `LayerConfig` has the general options.

    Attributes:
        activation: as in `mega_moe`.
        score, renormalize, scale, num_groups, top_groups, group_best, choose_by: as in `route`.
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
        for name in ("shared_intermediate", "identity_experts"):
            sizes[name] = getattr(self, name) or 1
        for name in ("hash_vocab_size", "latent"):
            sizes[name] = 1 if getattr(self, name) is None else getattr(self, name)
        check_sizes(**sizes)
        check_compute_dtype(self.compute_dtype, self.format)
        self._check_router()
        self._check_parts()
        self.check_kernels()
        if self.num_experts % (ranks := self.num_ranks()):
            raise ValueError(
                f"num_experts={self.num_experts} must be a multiple of the {ranks} ranks "
                f"along {self.split!r}"
            )

    def _check_router(self) -> None:
        check_score(self.score)
        groups = self.num_groups, self.top_groups, self.group_best
        check_choice(self.num_choices, self.top_k, *groups, self.choose_by)
        if self.logit_cap is not None and not _is_number(self.logit_cap, above=0):
            raise ValueError(f"logit_cap must be None or above 0; got {self.logit_cap!r}")
        if (eps := self.sparsemixer_eps) is None:
            return
        if not (eps == 0 or _is_number(eps, above=0)):
            raise ValueError(f"sparsemixer_eps must be None or at least 0; got {eps!r}")
        chooses = self.use_choice_bias or self.hash_vocab_size or self.num_groups > 1
        if chooses or self.score != "softmax" or self.shared_weighting == "joint":
            raise ValueError(
                "sparsemixer_eps chooses and weighs by the logits alone, so it excludes "
                "use_choice_bias, hash_vocab_size, num_groups, score and shared_weighting='joint'"
            )

    def _check_parts(self) -> None:
        if self.shared_weighting not in (None, "sigmoid", "joint"):
            raise ValueError(
                "shared_weighting must be None, 'sigmoid' or 'joint'; "
                f"got {self.shared_weighting!r}"
            )
        if not isinstance(self.norms, tuple) or not set(self.norms) <= set(NORMS):
            raise ValueError(f"norms must be a tuple of some of {NORMS}; got {self.norms!r}")
        if not self.shared_intermediate and (self.shared_weighting or self.shared_norms):
            raise ValueError(
                "shared_weighting and the shared experts' norms need a shared_intermediate above 0"
            )
        if self.use_latent_bias and not self.latent:
            raise ValueError("use_latent_bias needs latent, the width between the projections")
        if not self.gated and isinstance(self.activation, SwiGLU):
            raise ValueError("gated=False needs an activation of one argument, such as ReLU2()")

    @property
    def shared_norms(self) -> bool:
        return "shared_input" in self.norms or "shared_output" in self.norms

    def weights(self) -> list[Weight]:
        weights = self.router_weights()
        routed = self.num_experts, self.routed_features, self.intermediate
        weights += self._expert_weights("", *routed, self.use_bias)
        if self.shared_intermediate:
            shared = self.num_shared, self.hidden, self.shared_intermediate
            weights += self._expert_weights("shared_", *shared, self.use_shared_bias)
        return weights + self.outer_weights()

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

    def _expert_weights(
        self, prefix: str, count: int, features: int, width: int, biased: bool
    ) -> list[Weight]:
        routed = not prefix
        split = self.split if routed else None
        weight = partial(Weight, dtype=self.param_dtype, annotated=routed)
        matrix = partial(weight, spec=PartitionSpec(split, None, None), init=self.kernel_init)
        bias = partial(weight, spec=PartitionSpec(split, None), init=self.bias_init)
        weights = []
        for name in MATRICES if self.gated else MATRICES[1:]:
            shape = (count, features, width) if name == "down" else (count, width, features)
            kernel = matrix(prefix + name, shape, transposed=True)
            weights.append(kernel.quantized(self.format_of(kernel.name)))
            if biased:
                weights.append(bias(f"{prefix}{name}_bias", shape[:2]))
        return weights


def _replicated(name: str, shape: tuple, dtype: Any, init: Any, **options: Any) -> Weight:
    return Weight(name, shape, dtype, PartitionSpec(*[None] * len(shape)), init, **options)


def _is_number(value: Any, above: float) -> bool:
    return isinstance(value, numbers.Real) and above < float(value) < math.inf


def _round_robin(num_experts: int, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return jnp.arange(shape[0] * shape[1], dtype=dtype).reshape(shape) % num_experts
