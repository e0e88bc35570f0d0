"""One safetensors file. The library can neither hand FP8 to NumPy nor copy a tensor unread."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import huggingface_hub as hub
import jax.numpy as jnp
import numpy as np
import safetensors

from jax_megamoe.checkpoints import files

_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "F4": np.uint8,  # two to a byte
}


class Raw(NamedTuple):
    """A tensor as a file holds it: its type's name there, its shape and its bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        dtype = next(name for name, dtype in _DTYPES.items() if array.dtype == dtype)
        return cls(dtype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def equals(self, other: "Raw") -> bool:
        return self[:2] == other[:2] and np.array_equal(self.data, other.data)


class Shard:
    """A file that is mapped into memory.

    Attributes:
        names: of its tensors.
        metadata: the text in its header.
    """

    def __init__(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "numpy"):  # checks every offset against the file
                header = hub.parse_local_safetensors_file_metadata(path)
        except safetensors.SafetensorError as error:
            raise files.unreadable(path, error) from error
        self._tensors, self.metadata = header.tensors, header.metadata or {}
        self.path, self.names, self._version = path, list(header.tensors), files.version(path)
        file = np.asarray(np.memmap(path, np.uint8, "r"))
        size = max((info.data_offsets[1] for info in self._tensors.values()), default=0)
        self._data = file[len(file) - size :]

    def raw(self, name: str) -> Raw:
        # A file that has been replaced or removed stays mapped, but one that is rewritten changes.
        now = files.version(self.path)
        if now and self._version and now.inode == self._version.inode and now != self._version:
            raise files.changed(self.path)
        if (info := self._tensors.get(name)) is None:
            raise ValueError(f"{self.path} lacks {name}, which the index places there")
        return Raw(info.dtype, tuple(info.shape), self._data[slice(*info.data_offsets)])

    def tensor(self, name: str) -> np.ndarray:
        dtype, shape, data = self.raw(name)
        if dtype not in _DTYPES:
            raise ValueError(f"{name} in {self.path} has the unsupported type {dtype}")
        shape = (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape
        return data.view(_DTYPES[dtype]).reshape(shape)


def write_shard(path: Path, tensors: Mapping[str, Raw], metadata: Mapping[str, str]) -> None:
    def width(name: str) -> float:
        return tensors[name].data.size / (np.prod(tensors[name].shape) or 1)

    order = sorted(tensors, key=width, reverse=True)  # so that every tensor is aligned
    offsets, end = {}, 0
    for name in order:
        offsets[name] = [end, end := end + tensors[name].data.size]
    header = {"__metadata__": {"format": "pt", **metadata}} | {
        name: {"dtype": raw.dtype, "shape": raw.shape, "data_offsets": offsets[name]}
        for name, raw in tensors.items()
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.write(tensors[name].data.data)
