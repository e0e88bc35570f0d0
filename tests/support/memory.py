"""What XLA allocates for a call, beside its arguments and results."""

import jax


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
