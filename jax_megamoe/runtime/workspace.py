"""`PeerWorkspace`: the memory through which kernels on different ranks reach each other."""

import dataclasses
import math
import numbers
from typing import Any, Self

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_megamoe.runtime import peer_memory
from jax_megamoe.runtime.axes import Axes, as_axes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class PeerWorkspace:
    """Lets a kernel read and write its peers over NVLink, in place of XLA's collectives.

    Make one with `for_moe` or `for_matmul`, outside `jit` and in every process, and pass it to any
    number of calls. All ranks must make those calls in the same order.

    A workspace is hashable and holds no `jax.Array`. Leaving its `with` block closes it, unless
    an exception is raised and it has peers in other processes, for which closing would wait.

    Example:
        >>> with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8, hidden=64, top_k=2) as ws:
        ...     layer = lambda *args: mm.mega_moe(*args, axis_name="ep", workspace=ws)
        ...     layer = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
        ...     y = jax.jit(layer)(x, ids, weights, experts).block_until_ready()

    Attributes:
        op: "moe" or "matmul".
        axis_sizes: The mesh's axes and their sizes.
        axes: The axes along which ranks are peers.
        capacity: The largest call, by the names of the constructor's arguments.
        nbytes: Bytes taken on each device: 0 where no kernel can use a workspace.
    """

    op: str
    axis_sizes: dict[Any, int]
    axes: Axes
    capacity: dict[str, int]
    nbytes: int
    memory: peer_memory.PeerMemory = dataclasses.field(repr=False)

    @classmethod
    def for_moe(
        cls,
        mesh: Mesh | AbstractMesh,
        axis_name: Any,
        *,
        max_tokens: int,
        hidden: int,
        top_k: int,
        timeout_s: float = 300,
        spare_sms: int = 0,
    ) -> Self:
        """A workspace for `mega_moe` with up to `max_tokens` tokens a rank, `vmap` axes included.

        Args:
            mesh: The mesh of the call's `shard_map`. An `AbstractMesh` stands for Hopper GPUs and
                allocates nothing, which is enough to read `nbytes` and to lower a program.
            axis_name: The call's `axis_name`, or its last axes. Their ranks must share a host.
            max_tokens: The most tokens that one rank brings to a call. A larger call is an error.
            hidden: The largest width of a token.
            top_k: The most experts for a token.
            timeout_s: How many seconds a kernel waits for a peer before it gives up.
            spare_sms: How many of the GPU's multiprocessors the kernel leaves free. A collective
                that runs while the kernel waits needs some. By default, XLA runs none then.
        """
        capacity = {"max_tokens": max_tokens, "hidden": hidden, "top_k": top_k}
        return cls._create("moe", mesh, as_axes(axis_name), capacity, timeout_s, spare_sms)

    @classmethod
    def for_matmul(
        cls,
        mesh: Mesh | AbstractMesh,
        axis_name: Any,
        *,
        max_rows: int,
        columns: int,
        timeout_s: float = 300,
        spare_sms: int = 0,
    ) -> Self:
        """A workspace for results of up to `[max_rows, columns]`, counted before scattering.

        The other arguments are as in `for_moe`.
        """
        capacity = {"max_rows": max_rows, "columns": columns}
        return cls._create("matmul", mesh, as_axes(axis_name), capacity, timeout_s, spare_sms)

    @classmethod
    def _create(
        cls,
        op: str,
        mesh: Mesh | AbstractMesh,
        axes: Axes,
        capacity: dict[str, int],
        timeout_s: float,
        spare_sms: int,
    ) -> Self:
        _check_mesh(mesh, axes)
        _check_numbers(capacity, timeout_s, spare_sms)
        sizes = tuple(int(size) for size in capacity.values())
        nbytes = peer_memory.bytes_on_each_rank(op, mesh, axes, sizes)
        request = peer_memory.Request(nbytes, sizes, float(timeout_s), int(spare_sms))
        memory = peer_memory.connect(mesh, axes, request)
        return cls(op, dict(mesh.shape), axes, capacity, nbytes, memory)

    @property
    def num_ranks(self) -> int:
        return math.prod(self.axis_sizes[axis] for axis in self.axes)

    def check(self) -> None:
        """Raises `RuntimeError` if a finished call failed, such as by a rank that never arrived.

        Calls are asynchronous, so block on their results first.
        """
        self._require_open()
        if failure := self.memory.failure():
            raise RuntimeError(failure)

    def close(self) -> None:
        """Frees the memory. Call it in every process, once the results of all calls are ready.

        A workspace that is dropped without this keeps its memory, and gives a `ResourceWarning`.
        """
        self.memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *details: object) -> None:
        # Closing waits for peers in other processes, and they know nothing of this one's failure.
        if not (failure and self.memory.spans_processes):
            self.close()

    def _require_open(self) -> None:
        if self.memory.closed:
            raise ValueError("workspace is closed: make a new PeerWorkspace")


def check_workspace(workspace: Any, op: str, axes: Axes, may_be_last: bool = False) -> None:
    """Raises unless a call of `op` over `axes`, in the current `shard_map`, may use `workspace`.

    With `may_be_last`, the workspace may join the ranks along only the last of those axes.
    """
    if not isinstance(workspace, PeerWorkspace):
        raise TypeError(f"workspace must be a PeerWorkspace, got {type(workspace).__name__}")
    workspace._require_open()
    if workspace.op != op:
        raise ValueError(
            f"workspace was made by PeerWorkspace.for_{workspace.op}; this call needs "
            f"PeerWorkspace.for_{op}"
        )
    if workspace.axes != (axes[-len(workspace.axes) :] if may_be_last else axes):
        raise ValueError(
            f"workspace was made for axis_name={workspace.axes}, but the call has "
            f"axis_name={axes or None}" + may_be_last * ", which must end with those axes"
        )
    mesh = jax.sharding.get_abstract_mesh()
    if list(mesh.shape.items()) != list(workspace.axis_sizes.items()):
        raise ValueError(
            f"workspace was made for the mesh {workspace.axis_sizes}, but the call is on "
            f"{dict(mesh.shape)}: make a workspace for each mesh"
        )
    if automatic := [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]:
        raise ValueError(f"a workspace needs shard_map over the whole mesh, also over {automatic}")


def check_capacity(workspace: PeerWorkspace, **needed: int) -> None:
    """Raises if a call needs more than the workspace was made for. Keys are as in `capacity`."""
    for name, size in needed.items():
        if size > workspace.capacity[name]:
            raise ValueError(
                f"workspace was made with {name}={workspace.capacity[name]}, but this call needs "
                f"{size} on each rank, vmap axes included: make a larger one"
            )


def _check_mesh(mesh: Any, axes: Axes) -> None:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis_name must be among the mesh's axes {mesh.axis_names}, got {axes}")


def _check_numbers(capacity: dict[str, int], timeout_s: float, spare_sms: int) -> None:
    if not isinstance(spare_sms, numbers.Integral) or not 0 <= int(spare_sms) <= 128:
        raise ValueError(f"spare_sms must be an integer from 0 to 128, got {spare_sms!r}")
    for name, size in capacity.items():
        if not isinstance(size, numbers.Integral) or not 1 <= int(size) < 2**31:
            raise ValueError(f"{name} must be a positive 32-bit integer, got {size!r}")
    if not isinstance(timeout_s, numbers.Real) or not 0 < float(timeout_s) <= 1e9:
        raise ValueError(f"timeout_s must be a positive number of seconds, got {timeout_s!r}")
