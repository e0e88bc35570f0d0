"""A fused kernel's own call for a case, which can also keep gate and up."""

import jax
import numpy as np

from jax_megamoe.moe.arithmetic import arithmetic_of
from jax_megamoe.moe.kernel import Keep, moe_call
from jax_megamoe.moe.operands import Operands, Options, Tokens
from jax_megamoe.runtime import tuning
from support import oracle, tolerance


def operands_of(case):
    return Operands(Tokens(*case.args[:3]), case.experts, case.shared, np.int32(0), case.lora)


def options_of(case, implementation, **fields):
    compute_dtype = case.compute_dtype and np.dtype(case.compute_dtype)
    arithmetic = arithmetic_of(case.experts, case.x.dtype, compute_dtype)
    fields = {"tuning": tuning.current(), "x_dtype": case.x.dtype} | fields
    return Options(arithmetic, case.activation, case.x.dtype, implementation, **fields)


def random_keep(case):
    """The slots take rows in a random order. A few are below 0, and a few past the capacity."""
    shapes = [case.ids.shape] + ([(len(case.ids), case.shared.num_experts)] if case.shared else [])
    orders = [np.random.default_rng(shape).permutation(np.prod(shape)) for shape in shapes]
    return [
        _with_spare_rows(np.int32(order.reshape(shape) - order.size // 8), order.size * 3 // 4)
        for order, shape in zip(orders, shapes, strict=True)
    ]


def _with_spare_rows(rows, count, spare=3):
    return Keep(np.where(rows < count, rows, rows + spare), count + spare, np.int32(count))


def run_keeping(case, implementation, keep):
    """The call's results, by name."""
    options = options_of(case, implementation)
    call = jax.jit(lambda operands: moe_call(implementation, operands, options, keep=keep).run())
    return jax.tree.map(np.asarray, call(operands_of(case)))


def check_kept(case, implementation, keep, results):
    """Each row that a slot names holds that slot's gate and up, to within one rounding."""
    for name in filter(lambda name: "kept" in name, results):
        assert not results[name][keep[name.startswith("shared")].used :].any()
    rows = oracle.rows_of(case.x, case.experts, case.compute_dtype)
    layer = case.oracle(arithmetic=tolerance.of(implementation, rows).arithmetic)
    for is_shared, slots, inputs in layer.activation_inputs():
        places = keep[is_shared].rows[slots]
        is_kept = (places >= 0) & (places < keep[is_shared].capacity)
        for name, expected in inputs.items():
            kept = results[f"{'shared.' * is_shared}kept.{name}"]
            tolerance.assert_elements_within(kept[places[is_kept]], expected[is_kept])
