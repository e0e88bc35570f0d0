"""A checked grouped product, in the one form that every backend takes."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.quant import QArray
from jax_megamoe.runtime.tuning import Tuning


class Product(enum.Enum):
    DOT = "[M, k] by [G, k, n]"
    DOT_TRANSPOSED = "[M, k] by [G, n, k]"
    OUTER = "[M, k] by [M, n], which gives [G, k, n]"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    """The rows `tokens[indices]`, which a kernel gathers as it loads them."""

    tokens: Any  # [T, width]
    indices: jax.Array  # int32 [M], all in bounds

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.indices.shape, self.tokens.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.tokens.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update:
    """A product of low rank, of one float dtype, which is scaled and added in float32.

    Attributes:
        main_dtype: What the product that it is added to may be rounded to beforehand.
    """

    low: jax.Array  # [M, r]
    factors: jax.Array  # [G, n, r]
    scale: float = dataclasses.field(metadata={"static": True})
    main_dtype: np.dtype = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activated:
    """What the forward pass had between an expert's projections.

    Attributes:
        inputs: `(gate, up)` or `(up,)`, each `[M, I]` in the dtype of the gradients.
        weights: float32 `[M]`, the routing weights.
        rows: What `as_rows` rounded the intermediate to.
    """

    inputs: tuple[jax.Array, ...]
    weights: jax.Array
    activation: (
        Any  # A pytree that takes the inputs. Only `through_activation` lets it have leaves.
    )
    rows: np.dtype = dataclasses.field(metadata={"static": True})
    wants_intermediate: bool = dataclasses.field(metadata={"static": True})


class Gradients(NamedTuple):
    """Of the arrays in `Activated`. All are zero past the last group."""

    inputs: tuple[Any, ...]
    weights: Any
    intermediate: Any  # No gradient: the rounded intermediate times its weight, if it is wanted.


class Operands(NamedTuple):
    """Float weights have the dtype of lhs, unless that is float32. So has an outer product's rhs.

    Only a quantised rhs meets a quantised lhs, which is in (1, 128) blocks with float32 scales.
    The rows of either product may be `Gathered`. Such a product is never differentiated, nor is
    one with any of the last three operands.
    """

    lhs: Any
    rhs: Any
    group_sizes: jax.Array  # int32 [G]
    layer: jax.Array | None = None  # int32 [], for weights that lead with an axis of layers
    update: Update | None = None
    second: tuple[jax.Array, Any] | None = None  # The lhs and rhs of a product to add in float32
    activated: Activated | None = None  # With it, the result is `Gradients`.

    def result_shape(self, product: Product) -> tuple[int, ...]:
        (num_rows, depth), rhs = self.lhs.shape, self.rhs.shape
        if product is Product.OUTER:
            return self.group_sizes.shape[0], depth, rhs[-1]
        return num_rows, rhs[-1 if product is Product.DOT else -2]

    def group_bounds(self) -> jax.Array:
        """`[G + 1]`. As in the kernels, a negative size is 0, and the groups end with the rows."""
        num_rows = self.lhs.shape[-2]
        sizes = jnp.pad(jnp.clip(self.group_sizes, 0, num_rows), (1, 0))
        return lax.associative_scan(lambda a, b: a + jnp.minimum(b, num_rows - a), sizes)

    @property
    def is_16_bit(self) -> bool:
        """Whether jnp may multiply in lhs's 16 bits. A code times its scale may not fit float16."""
        if isinstance(self.lhs, QArray) or self.lhs.dtype.itemsize != 2:
            return False
        return not (self.lhs.dtype == jnp.float16 and isinstance(self.rhs, QArray))


@dataclasses.dataclass(frozen=True)
class Provider:
    """Who supplies an op's grouped products.

    Attributes:
        op: The op's name, for warnings.
        function: The caller's own `lax.ragged_dot_general`.
        may_fall_back: Whether a named kernel leaves what it does not take to another.
        may_round: Whether a float32 result may pass through the operands' 16-bit dtype.
    """

    op: str
    implementation: str | None
    tuning: Tuning
    function: Callable[..., jax.Array] | None = None
    may_fall_back: bool = False
    may_round: bool = False
    is_backward: bool = False

    def lenient(self) -> "Provider":
        return dataclasses.replace(self, may_fall_back=True)

    def for_gradients(self) -> "Provider":
        return dataclasses.replace(self, may_fall_back=True, is_backward=True)


@dataclasses.dataclass(frozen=True)
class Options:
    product: Product
    out_dtype: np.dtype
    provider: Provider
