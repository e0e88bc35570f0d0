"""How a grouped product is divided among devices, given how its arrays lie on them.

Its dimensions are named by letters: m for the rows, g for the groups, k and n.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jax_megamoe.quant import QArray, regrid
from jax_megamoe.ragged.operands import Product
from jax_megamoe.runtime.account import count_bytes

DIMENSIONS = {
    Product.DOT: ("mk", "gkn", "mn"),
    Product.DOT_TRANSPOSED: ("mk", "gnk", "mn"),
    Product.OUTER: ("mk", "mn", "gkn"),
}
"""Of lhs, rhs and the result."""

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """Which part of the product each device of `mesh` computes.

    Attributes:
        axes: The mesh axes that divide each dimension. None of them divides two.
        scattered: For each dimension of the result, those that divide it further as it is summed.
    """

    mesh: AbstractMesh
    axes: dict[str, Axes]
    scattered: dict[str, Axes]

    def count(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def of_operand(self, operand: Any, dimensions: str) -> Any:
        """Its shardings. Scales stay whole along a dimension where one serves all."""

        def of_leaf(leaf: Any) -> jax.NamedSharding:
            pairs = zip(dimensions, leaf.shape, strict=True)
            return self._sharding([self.axes[name] if size > 1 else () for name, size in pairs])

        return jax.tree.map(of_leaf, operand)

    def part_of(self, operand: Any, dimensions: str) -> Any:
        """The shapes that one device holds."""

        def of_leaf(leaf: Any, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sharding.shard_shape(leaf.shape), leaf.dtype)

        return jax.tree.map(of_leaf, operand, self.of_operand(operand, dimensions))

    def of_result(self) -> jax.NamedSharding:
        return self._sharding([self.axes[name] + more for name, more in self.scattered.items()])

    def _sharding(self, entries: list[Axes]) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(*(axes or None for axes in entries)))


def choose(product: Product, arrays: Sequence[Any], whole: str = "") -> Split:
    """For lhs, rhs and the result, as shapes with shardings. It leaves in place all that it can.

    Where one mesh axis divides different dimensions of two arrays, groups go first, and then the
    larger array. The dimensions in `whole` are not divided.
    """
    dimensions = DIMENSIONS[product]
    codes = [array.qvalue if isinstance(array, QArray) else array for array in arrays]
    mesh, found = _on_one_mesh(codes)
    lying = [dict(zip(*pair, strict=True)) for pair in zip(dimensions, found, strict=True)]
    most = _most_parts(dimensions, arrays) | dict.fromkeys(whole, 1)

    def dividing(name: str, axes: Axes) -> Axes:
        while most[name] % math.prod(mesh.shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes

    by_size = sorted((1, 0, 2), key=lambda i: -count_bytes(arrays[i]))
    claims = [claim for i in by_size for claim in lying[i].items()]
    axes: dict[str, Axes] = dict.fromkeys("mgkn", ())
    for name, wanted in sorted(claims, key=lambda claim: claim[0] != "g"):
        free = tuple(axis for axis in wanted if not any(axis in taken for taken in axes.values()))
        axes[name] = dividing(name, axes[name] + free)

    summed = [axis for name in axes if name not in dimensions[2] for axis in axes[name]]
    scattered = {}
    for name, wanted in lying[2].items():
        more = tuple(axis for axis in wanted if axis in summed)
        scattered[name] = dividing(name, axes[name] + more)[len(axes[name]) :]
    return Split(mesh, axes, scattered)


def _most_parts(dimensions: Sequence[str], arrays: Sequence[Any]) -> dict[str, int]:
    """Into how many equal parts each dimension divides, with no block of scales cut."""
    most = dict.fromkeys("mgkn", 0)
    for names, array in zip(dimensions, arrays, strict=True):
        for axis, (name, length) in enumerate(zip(names, array.shape, strict=True)):
            most[name] = math.gcd(most[name], length)
            if isinstance(array, QArray) and not regrid.constant_along(array, axis):
                num_blocks, rest = divmod(length, regrid.full_block(array)[axis] or length)
                most[name] = 1 if rest else math.gcd(most[name], num_blocks)
    return most


def _on_one_mesh(arrays: Sequence[Any]) -> tuple[AbstractMesh, list[list[Axes]]]:
    """A mesh that fits the arrays' shardings, and its axes that divide each of their dimensions.

    XLA says only which part each device holds. Along a mesh axis, that part moves in equal steps.
    """
    starts = np.concatenate([_starts(array) for array in arrays])
    num_devices = starts.shape[1]
    sizes: dict[str, int] = {}
    steps: dict[str, np.ndarray] = {}
    while (stride := math.prod(sizes.values())) < num_devices:
        name, left = f"axis_{len(sizes)}", num_devices // stride
        for size in (size for size in range(2, left + 1) if left % size == 0):
            moves = np.diff(starts.reshape(len(starts), -1, size, stride), axis=2)
            if (moves == moves[:, :1, :1, :1]).all():
                steps[name] = moves[:, 0, 0, 0]
                break
        sizes[name] = size

    def axes_of(row: int) -> Axes:
        moving = (name for name in steps if steps[name][row])
        return tuple(sorted(moving, key=lambda name: -steps[name][row]))

    rows = iter(range(len(starts)))
    found = [[axes_of(next(rows)) for _ in array.shape] for array in arrays]
    return AbstractMesh(tuple(sizes.values())[::-1], tuple(sizes)[::-1]), found


def _starts(array: Any) -> np.ndarray:
    """`[ndim, devices]`: where each device's part starts, in a shape that any sharding divides."""
    num_devices = array.sharding.num_devices
    parts = array.sharding.devices_indices_map((num_devices,) * array.ndim)
    return np.array([[part.start or 0 for part in parts[i]] for i in range(num_devices)]).T
