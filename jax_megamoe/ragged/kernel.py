"""The calls that ffi/bindings/ragged_call.cc reads, and the choice of their variant."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_megamoe.moe.activations import FUSED, activation_attributes
from jax_megamoe.quant import QArray
from jax_megamoe.ragged.operands import Activated, Gathered, Gradients, Operands, Options, Product
from jax_megamoe.runtime.backends import BACKENDS
from jax_megamoe.runtime.choice import Refused
from jax_megamoe.runtime.kernel_call import KernelCall
from jax_megamoe.runtime.rows import ROW_BLOCK
from jax_megamoe.runtime.variants import Variant, variant_names
from jax_megamoe.runtime.weights import weight_operands


def ragged_call(implementation: str, operands: Operands, options: Options) -> KernelCall:
    """The call whose results `result_of` reads."""
    lhs, rhs, group_sizes, layer, update, second, activated = operands
    inputs = _row_operands("lhs", lhs) | {"group_sizes": group_sizes}
    shape = operands.result_shape(options.product)
    results = {"y": jax.ShapeDtypeStruct(shape, options.out_dtype)}
    attributes: dict[str, int | float | str] = {}
    if options.product is Product.OUTER:
        op, groups = "ragged_outer", 1
        inputs |= _row_operands("rhs", rhs)
    else:
        op, groups = "ragged_dot", len(group_sizes)
        inputs |= weight_operands("rhs", rhs) | {"layer": jnp.int32(0) if layer is None else layer}
        attributes["transpose_rhs"] = int(options.product is Product.DOT_TRANSPOSED)
    if second:
        inputs |= _row_operands("second.lhs", second[0]) | weight_operands("second.rhs", second[1])
    if update:
        inputs |= {"low": update.low, "factors": update.factors}
        attributes["update_scale"] = float(update.scale)
    if activated:
        if type(activated.activation) not in FUSED:
            raise Refused("it has the gradient of no activation but SwiGLU, GeGLU, SiTU and ReLU2")
        inputs |= dict(zip(("up", "gate"), reversed(activated.inputs), strict=False))
        inputs["weights"] = activated.weights
        results |= _more_results(activated, results["y"])
        attributes |= activation_attributes(activated.activation) | {"rows": activated.rows.name}
        attributes["wants_intermediate"] = int(activated.wants_intermediate)
    tuning = options.provider.tuning
    call = KernelCall(implementation, op, inputs, results, attributes, tuning=tuning)
    if options.provider.op != "ragged_dot" and _is_for_another_kernel(call):
        call = dataclasses.replace(call, tuning=dataclasses.replace(tuning, variant="auto"))
    *_, rows, columns = shape
    return call.configured(functools.partial(_lines_loaded, rows / groups, columns, groups > 1))


def result_of(results: dict[str, jax.Array]) -> jax.Array | Gradients:
    if "dweights" not in results:
        return results["y"]
    inputs = tuple(results[name] for name in ("dgate", "y") if name in results)
    dweights = functools.reduce(jnp.add, results["dweights"])
    return Gradients(inputs, dweights, results.get("intermediate"))


def _row_operands(name: str, rows: Any) -> dict[str, jax.Array]:
    if isinstance(rows, Gathered):
        return _row_operands(name, rows.tokens) | {f"{name}.indices": rows.indices}
    if isinstance(rows, QArray):
        return {name: rows.qvalue, f"{name}.scale": rows.scale}
    return {name: rows}


def _more_results(activated: Activated, y: jax.ShapeDtypeStruct) -> dict[str, jax.ShapeDtypeStruct]:
    """Beside "y", which is up's gradient. Each block of columns has its part of "dweights"."""
    rows, columns = y.shape
    parts = jax.ShapeDtypeStruct((-(-columns // ROW_BLOCK[1]), rows), jnp.float32)
    wanted = {"dgate": len(activated.inputs) == 2, "intermediate": activated.wants_intermediate}
    return {name: y for name in wanted if wanted[name]} | {"dweights": parts}


def _is_for_another_kernel(call: KernelCall) -> bool:
    """One step of the layer runs several kernels, and a tuned variant may be that of only some."""
    if not BACKENDS[call.implementation].is_hopper:
        return False
    known = (variant_names(call.implementation, op) for op in ("moe", "ragged_dot"))
    return any(call.tuning.variant in names for names in known) and not call.offered(call.tuning)


def _lines_loaded(rows: float, columns: int, is_mean: bool, variant: Variant) -> float:
    """For one step of all a group's tiles. On average a group leaves half a tile empty."""
    if not variant.rows:
        return 0
    row_tiles = max(1, rows / variant.rows + 0.5) if is_mean else -(-rows // variant.rows)
    return row_tiles * -(-columns // variant.columns) * (variant.rows + variant.columns)
