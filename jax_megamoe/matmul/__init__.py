"""Matrix products, alone and fused with the collective that follows them."""

import inspect

from jax_megamoe.matmul.api import (
    all_gather_matmul,
    matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
)

# `jax_megamoe.matmul` is this function, so `import jax_megamoe.matmul.api as a` looks in it.
vars(matmul).update({name: value for name, value in vars().items() if inspect.ismodule(value)})

__all__ = ["all_gather_matmul", "matmul", "matmul_all_reduce", "matmul_reduce_scatter"]
