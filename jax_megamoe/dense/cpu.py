"""The matmul ops on the CPU kernel, by the call that ffi/bindings/cpu_calls.h reads.

Weights go to the kernel as they are stored.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_megamoe.dense import reference, staging
from jax_megamoe.dense.operands import Matrix, Operands, Options, product_shape, sizes
from jax_megamoe.quant import QArray, qtypes, regrid
from jax_megamoe.runtime.arguments import values
from jax_megamoe.runtime.kernel_call import KernelCall
from jax_megamoe.runtime.weights import SCALE_BLOCK, weight_operands

_LEAST_WIDTH = 256
"""With a smaller k or n, copying the rows and the result outweighs the product."""

_MOST_ROWS_BY_FLOATS = 64
"""With more, XLA's widening of 16-bit weights costs too little for the kernel to gain."""

_FIT_A_BYTE = (qtypes.INT8, qtypes.INT4, qtypes.E2M1)
"""The codes that the kernel multiplies by int8 rows as integers."""


def is_slower_than_xla(operands: Operands, options: Options) -> bool:
    """Whether the default should leave this call to the reference, though the kernel takes it."""
    m, k, n = sizes(operands, options)
    if min(k, n) < _LEAST_WIDTH:
        return True
    w = operands.w
    return not isinstance(w, QArray) and (w.dtype == jnp.float32 or m > _MOST_ROWS_BY_FLOATS)


def matmul(operands: Operands, options: Options) -> jax.Array:
    """The kernel reaches no peers, so XLA's collective follows it even with a workspace."""
    x, w, transpose_w = operands.x, operands.w, options.transpose_w
    m, k, n = sizes(operands, options)

    def run(inputs: staging.Named, dtype: DTypeLike) -> jax.Array:
        return product(inputs, n, dtype, transpose_w).reshape(product_shape(operands, options))

    if (
        isinstance(x, QArray)
        and isinstance(w, QArray)
        and reference.sums_in_int32(x, w, transpose_w)
    ):
        codes = _weights(QArray(w.qvalue, jnp.ones((1, 1), jnp.float32)), transpose_w)
        sums = run({"x": x.qvalue.reshape(m, k).astype(jnp.int8)} | codes, jnp.int32)
        y = reference.partial_result(reference.scaled(sums, x, w, transpose_w), operands, options)
    else:
        y = run(_inputs(operands, options), options.wire_dtype)
    return reference.finish(y, operands, options) if options.axes else y


def product(inputs: staging.Named, n: int, dtype: DTypeLike, transpose_w: bool) -> jax.Array:
    results = {"y": jax.ShapeDtypeStruct((len(inputs["x"]), n), dtype)}
    call = KernelCall("cpu", "matmul", inputs, results, {"transpose_w": int(transpose_w)})
    return call.configured().run()["y"]


def _inputs(operands: Operands, options: Options) -> staging.Named:
    x, w = staging.as_rows(operands.x), operands.w
    inputs = _rows(x, w) | _weights(staging.without_zero_point(w), options.transpose_w)
    # x's own zero points are in its rows already.
    rows = values(x, jnp.float32)
    zero_points = staging.zero_point_term(rows, w, int(options.transpose_w))
    addend = staging.addend(operands.addend, zero_points, sizes(operands, options)[2])
    return inputs if addend is None else inputs | {"addend": addend}


def _rows(x: Matrix, w: Matrix) -> staging.Named:
    """Rows are few beside the weights, so they may be widened. No element is rounded."""
    if not isinstance(x, QArray):
        return {"x": x}
    if x.zero_point is not None or staging.group_size(x, 1) % SCALE_BLOCK:
        return {"x": values(x, jnp.float32)}
    # Every code is exact in bfloat16, which some processors multiply twice as fast as float32.
    # Bytes by bytes are faster still.
    in_bytes = qtypes.is_integer(x.qtype) and isinstance(w, QArray) and w.qtype in _FIT_A_BYTE
    codes = qtypes.decode(x.qvalue, x.qtype).astype(jnp.int8 if in_bytes else jnp.bfloat16)
    return {"x": codes, "x.scale": regrid.reblocked(x, 1, SCALE_BLOCK).scale.astype(jnp.float32)}


def _weights(w: Matrix, transpose_w: bool) -> staging.Named:
    if transpose_w or not isinstance(w, QArray):
        return weight_operands("w", w)
    # XLA drops the codes' transpose, and cancels the two of the scales.
    transposed = regrid.rebuilt(w, jnp.transpose, regrid.full_block(w)[::-1])
    operands = {name: array.T for name, array in weight_operands("w", transposed).items()}
    return operands | {"w": w.qvalue}
