"""Refuses qwix's rules, which work by replacing JAX's products while a module runs.

Our kernels are no such product. A rule would reach only the router, and that only in a call that
happens to be traced anew.
"""

import sys

import jax
from jax import lax

from jax_megamoe.layers.state import Arrays


def check_not_intercepted(arrays: Arrays, mutation_error: type[Exception]) -> None:
    """Traces one product with the layer's own kernel, and raises if something else comes of it.

    Args:
        mutation_error: What flax raises if a rule adds to the module's state during that trace.
    """
    kernel = arrays.get("router", arrays.get("kernel"))
    if kernel is None or "qwix" not in sys.modules:
        return
    product = jax.make_jaxpr(lambda x: lax.dot_general(x, kernel, (((), ()), ((), ()))))
    try:
        # Inside `shard_map`, a cast may come before the product.
        is_plain = len(product(jax.ShapeDtypeStruct((1,), kernel.dtype)).eqns) <= 2
    except mutation_error:
        is_plain = False
    if not is_plain:
        raise ValueError(
            "a qwix rule matches this layer, and cannot reach its kernels: leave it out of the "
            "rule's module_path. For adapters use MoE's lora_rank, and for other formats use "
            "quantize or compute_dtype."
        )
