"""What loading and saving need where a program has several processes."""

import builtins
import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

T = TypeVar("T")

_MESSAGE_BYTES = 1 << 14


def on_first_process(
    work: Callable[[Callable[[int], T]], None], gather: Callable[[int], T]
) -> None:
    """Runs `work` in the first process. All return when it is done, or raise what it raised.

    `work` gets `gather`, which every process must run together: the others wait to be told when.
    """
    if jax.process_index() > 0:
        while isinstance(message := _from_first(), int):
            gather(message)
        if message is not None:
            kind, text = message
            raise getattr(builtins, kind)(f"in process 0: {text}")
        return
    try:
        work(lambda index: gather(_from_first(index)))
    except BaseException as error:
        kinds = (FileExistsError, FileNotFoundError, OSError, TypeError, ValueError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        _from_first([kind.__name__, (str(error) or repr(error))[: _MESSAGE_BYTES // 16]])
        raise
    _from_first(None)


def all_agree(mesh: Mesh | None, text: str) -> bool:
    """Whether every process of `mesh` has the same text."""
    if mesh is None or not mesh.is_multi_process:
        return True
    flat = Mesh(mesh.devices.ravel(), ("devices",))
    own = np.array([zlib.crc32(text.encode())], np.uint32)
    with jax.set_mesh(None):
        sharding = NamedSharding(flat, jax.P("devices"))
        sums = jax.make_array_from_callback((flat.size,), sharding, lambda _: own)
        return bool(sums.min() == sums.max())


def _from_first(message: Any = None) -> Any:
    if jax.process_count() == 1:
        return message
    words = np.frombuffer(json.dumps(message).encode().ljust(_MESSAGE_BYTES), np.int32)
    with jax.set_mesh(None):
        return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes())
