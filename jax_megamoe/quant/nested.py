"""A `QArray` whose scales are themselves quantised, as NVFP4's are."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from jax_megamoe.quant import blocks, formats
from jax_megamoe.quant.qarray import QArray


@jax.tree_util.register_pytree_with_keys_class
class NestedQArray(QArray):
    """Its `scale` is `block_scale * outer_scale`, and is worked out where it is read.

    So a slice of the leaves costs no more than that slice's scales, while float32 scales for all
    groups of 16 would take half as much memory as the codes.

    Args:
        qvalue, block: As in `QArray`.
        block_scale: One narrow float for each block.
        outer_scale: float32, with the rank of `qvalue`, and length 1 along the axes of a matrix.
    """

    _LEAVES: ClassVar = ("qvalue", "block_scale", "outer_scale")

    block_scale: jax.Array
    outer_scale: jax.Array
    zero_point = None

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        # `dataclasses.replace` passes `QArray`'s fields, with the scales multiplied out.
        return QArray(**fields) if "scale" in fields else super().__new__(cls)

    def __init__(
        self, qvalue: Any, block_scale: Any, outer_scale: Any, *, block: Sequence[int | None]
    ) -> None:
        plain = QArray(qvalue, block_scale, block=block)
        if not blocks.broadcasts(outer_scale.shape, block_scale.shape):
            raise ValueError(
                f"outer_scale has shape {outer_scale.shape}, which does not broadcast against "
                f"the blocks' scales, {block_scale.shape}"
            )
        self._fill((qvalue, block_scale, outer_scale), plain.tree_flatten_with_keys()[1])

    @property
    def scale(self) -> jax.Array:  # type: ignore[override]
        return formats.widened(self.block_scale) * self.outer_scale

    @property
    def scale_shape(self) -> blocks.Shape:
        return self.block_scale.shape

    def in_blocks(self, block: blocks.Block) -> "NestedQArray":
        return NestedQArray(self.qvalue, self.block_scale, self.outer_scale, block=block)

    def __repr__(self) -> str:
        leaves = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._LEAVES)
        return f"NestedQArray({leaves}, block={self.block})"
