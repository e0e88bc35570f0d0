"""The call that ffi/bindings/moe_call.cc reads, and the choice of its variant."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_megamoe.moe.activations import FUSED, activation_attributes
from jax_megamoe.moe.experts import BIASES, MATRICES, Experts, matrices_of
from jax_megamoe.moe.operands import Operands, Options
from jax_megamoe.quant import QArray
from jax_megamoe.runtime import choice, native
from jax_megamoe.runtime.choice import Refused
from jax_megamoe.runtime.kernel_call import KernelCall
from jax_megamoe.runtime.variants import Variant
from jax_megamoe.runtime.weights import weight_operands


class Keep(NamedTuple):
    """Where the kernel writes the activation's inputs of one stack of experts.

    Attributes:
        rows: int32, the row of each slot, or a value outside the capacity for none. It is `[T, K]`
            for routed experts, with the tokens of all ranks of a workspace in their order, and
            `[T, shared experts]` for shared ones.
        used: int32 `[]`. No slot may name a row from this one on, and those rows become zero.
    """

    rows: jax.Array
    capacity: int
    used: jax.Array


def moe_call(
    implementation: str,
    operands: Operands,
    options: Options,
    timeline_events: int = 0,
    keep: Sequence[Keep] = (),
) -> KernelCall:
    """The call whose result "y" is the layer's output.

    With `timeline_events`, its result "timeline" holds up to that many events of each warp.

    `keep` has an entry for the routed experts, and one for the shared ones if there are any. The
    results "kept.gate", "kept.up", "shared.kept.gate" and "shared.kept.up" are then
    `[capacity, I]`, with biases and adapters, and before any clamp. A row below `used` that no
    slot names holds anything.
    """
    if type(options.activation) not in FUSED:
        raise Refused("it fuses no activation but SwiGLU, GeGLU, SiTU and ReLU2")
    x, ids, weights, use_shared, shared_weights = operands.tokens
    inputs: Any = {"x": x.qvalue, "x.scale": x.scale} if isinstance(x, QArray) else {"x": x}
    inputs |= {"topk_ids": ids, "topk_weights": weights, "layer": operands.layer}
    stacks = {"": operands.experts} | ({"shared.": operands.shared} if operands.shared else {})
    for prefix, experts in stacks.items():
        for name in MATRICES + BIASES:
            inputs |= weight_operands(prefix + name, getattr(experts, name))
    inputs |= {"use_shared": use_shared, "shared_weights": shared_weights}
    inputs = {name: array for name, array in inputs.items() if array is not None}
    results = {"y": jax.ShapeDtypeStruct(x.shape, options.out_dtype)}
    if timeline_events:
        shape = native.load(implementation).timeline_shape(timeline_events)
        results["timeline"] = jax.ShapeDtypeStruct(shape, "int32")
    attributes: dict[str, Any] = activation_attributes(options.activation) | {
        "rows": options.arithmetic.rows.name,
        "depth_first": int(options.arithmetic.layout == "in_out"),
        "spread": options.spread,  # No handler reads it, but the best variant depends on it.
        "timeline_events": timeline_events,
    }
    if keep or operands.lora:
        attributes["backward_dtype"] = options.backward_dtype.name
    if operands.lora:
        attributes["adapter_scale"] = operands.lora.scale
        for name in MATRICES:
            if pair := getattr(operands.lora, name):
                inputs[f"{name}.lora_a"], inputs[f"{name}.lora_b"] = pair
    for (prefix, experts), kept in zip(stacks.items(), keep, strict=True) if keep else ():
        inputs |= {f"{prefix}kept.rows": kept.rows, f"{prefix}kept.count": kept.used}
        array = jax.ShapeDtypeStruct((kept.capacity, experts.intermediate), options.backward_dtype)
        *inward, _ = matrices_of(experts)
        results |= {f"{prefix}kept.{name}": array for name in inward}
    peers = options.workspace, options.axes
    call = KernelCall(implementation, "moe", inputs, results, attributes, *peers, options.tuning)
    return call.configured(functools.partial(_misfit, ids.size / options.spread, operands.experts))


def _misfit(slots: float, experts: Experts, variant: Variant) -> tuple[bool, int, int]:
    """Least for the smallest tile of twice the mean rows, which nearly every expert fits."""
    too_small = variant.rows < 2 * slots / experts.num_experts
    wide_tiles = min(slots, experts.num_experts) * -(-experts.intermediate // 128)
    columns = variant.columns if wide_tiles < choice.count_sms() else -variant.columns
    return too_small, -variant.rows if too_small else variant.rows, columns
