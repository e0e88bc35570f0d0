"""`x @ w` for floats of any width, on kernels in which a row's bits do not depend on the batch.

XLA chooses its product, and so the order of its sums, by the number of rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_megamoe.dense import cpu, kernel
from jax_megamoe.dense.operands import Operands, Options
from jax_megamoe.runtime import account, choice, tuning
from jax_megamoe.runtime.arguments import FLOATS, at_layer
from jax_megamoe.runtime.backends import NATIVE
from jax_megamoe.runtime.primitive import define_primitive, one_call_each
from jax_megamoe.runtime.repeatable import in_float32

_COLUMNS = 16  # Hopper's kernel takes multiples of this.
_PIECES = {"bfloat16": 1, "float16": 2, "float32": 3}
"""How many bfloat16 numbers add up to one of that dtype."""


class _Factors(NamedTuple):
    x: Array
    w: Array
    layer: Array | None

    @property
    def matrix(self) -> Array:
        return self.w if self.layer is None else at_layer(self.w, self.layer)


class _Settings(NamedTuple):
    dtype: np.dtype
    implementation: str | None


def project(
    x: Array, w: Array, dtype: np.dtype, implementation: str | None, layer: Array | None = None
) -> Array:
    """`[..., k]` times `[k, n]`, summed in float32 and rounded to `dtype`.

    With `layer`, `w` is a stack of such matrices, which the CPU kernel reads where it lies.
    Where no kernel takes the call, and for all derivatives, XLA multiplies in `dtype`.
    """
    is_sharded = any(any(jax.typeof(factor).sharding.spec) for factor in (x, w))
    if is_sharded or dtype not in FLOATS:
        return _by_xla(x, _Factors(x, w, layer).matrix, dtype)
    x, w = (factor if factor.dtype in FLOATS else factor.astype(dtype) for factor in (x, w))
    return _project(_Factors(x, w, layer), _Settings(np.dtype(dtype), implementation))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _project(factors: _Factors, settings: _Settings) -> Array:
    return _bind(factors, settings)


@functools.partial(_project.defjvp, symbolic_zeros=True)
def _project_jvp(settings: _Settings, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (factors,), ((dx, dw, _),) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms += [_by_xla(dx, factors.matrix, settings.dtype)]
    if not isinstance(dw, SymbolicZero):
        dw = dw if factors.layer is None else dw[factors.layer]
        terms += [_by_xla(factors.x, dw, settings.dtype)]
    return _project(factors, settings), functools.reduce(jnp.add, terms)


def _by_xla(x: Array, w: Array, dtype: np.dtype) -> Array:
    return jnp.matmul(x.astype(dtype), w.astype(dtype), precision=lax.Precision.HIGHEST)


def _lower(factors: _Factors, settings: _Settings, platform: str) -> Array:
    x, w, layer = factors

    def attempt(implementation: str) -> Array:
        if implementation not in NATIVE:
            return _by_xla(x, factors.matrix, settings.dtype)
        if any(jax.export.is_symbolic_dim(size) or size == 0 for size in x.shape + w.shape):
            raise choice.Refused("it takes no empty or symbolic axis")
        rows = x.reshape(-1, x.shape[-1])
        if implementation == "cpu":
            inputs = {"x": rows, "w": w} | ({} if layer is None else {"layer": layer})
            y = cpu.product(inputs, w.shape[-1], settings.dtype, transpose_w=False)
        else:
            y = _on_hopper(implementation, rows, factors.matrix, settings.dtype)
        return y.reshape(_result(factors, settings).shape)

    among = (*NATIVE, "reference")
    return choice.first_that_takes(
        attempt, settings.implementation, platform, among=among, may_fall_back=True
    )


def _on_hopper(implementation: str, x: Array, w: Array, dtype: np.dtype) -> Array:
    """Its tensor cores take 16 bits, so wider factors go in as further rows and columns."""

    def multiply(x: Array, w: Array, dtype: np.dtype) -> Array:
        return kernel.matmul_call(implementation, Operands(x, w), _options(dtype)).run()["y"]

    num_columns = w.shape[1]
    w = jnp.pad(w, ((0, 0), (0, -num_columns % _COLUMNS)))
    if x.dtype == w.dtype != jnp.float32:
        return multiply(x, w, dtype)[:, :num_columns]
    rows, columns = _pieces(x), _pieces(w)
    products = multiply(jnp.vstack(rows), jnp.hstack(columns), np.dtype(jnp.float32))
    blocks = [b for band in jnp.vsplit(products, len(rows)) for b in jnp.hsplit(band, len(columns))]
    return functools.reduce(jnp.add, blocks)[:, :num_columns].astype(dtype)


def _pieces(factor: Array) -> list[Array]:
    """Arrays in bfloat16 whose sum is `factor`, the smallest first."""
    if factor.dtype == jnp.bfloat16:
        return [factor]
    rest = in_float32(factor)
    pieces: list[Array] = []
    for _ in range(_PIECES[factor.dtype.name]):
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        rest, pieces = rest - piece, [piece.astype(jnp.bfloat16), *pieces]
    return pieces


def _options(dtype: np.dtype) -> Options:
    """A variant that `tuned` names is meant for the experts."""
    return Options(False, dtype, dtype, None, tuning.DEFAULT)


def _result(factors: _Factors, settings: _Settings) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*factors.x.shape[:-1], factors.w.shape[-1]), settings.dtype)


def _title(factors: _Factors, settings: _Settings) -> str:
    return f"projection of {account.spelled(factors.x)} by {account.spelled(factors.w)}"


def _batch(factors: _Factors, batched: _Factors, settings: _Settings) -> Array:
    if batched.w or batched.layer:
        return one_call_each(lambda one: _bind(one, settings), factors, batched)
    return _bind(factors, settings)


_bind = define_primitive(
    "megamoe_projection", title=_title, result=_result, lower=_lower, batch=_batch
)
