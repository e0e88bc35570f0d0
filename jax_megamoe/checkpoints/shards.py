"""The files of a Hugging Face checkpoint, fetched and read only when a tensor is asked for."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub import errors as hub_errors

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"

_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "F4": np.uint8,  # two to a byte
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
}


class Checkpoint:
    """A model in safetensors form, in a folder or on the Hugging Face Hub.

    Example:
        >>> checkpoint = Checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
        >>> checkpoint.config["hidden_size"], checkpoint["model.norm.weight"].shape
        (1024, (1024,))
    """

    def __init__(self, repo_or_folder: str | os.PathLike, *, revision: str | None = None) -> None:
        self.name = os.fspath(repo_or_folder)
        self._folder = Path(self.name).expanduser()
        self._commit: str | None = None
        if not self._folder.is_dir():
            if not isinstance(repo_or_folder, str) or self._folder.exists():
                raise FileNotFoundError(
                    f"{self.name} is not a folder; give the one that holds config.json"
                )
            self._folder = _download_config(self.name, revision).parent
            self._commit = self._folder.name  # so that all files come from one revision
        # The working directory and links may change while layers are still being read.
        self._folder = self._folder.resolve()
        self._versions = {path.name: _version(path) for path in self._folder.iterdir()}
        self.config: dict[str, Any] = self.read_json("config.json")
        self._shards: dict[str, _Shard] = {}
        self._files = self._list_tensors()
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        """A read-only view of a tensor. Only the parts that are used are read from disk."""
        if name not in self:
            raise ValueError(f"{self.name} has no tensor {name}")
        self._read.add(name)
        return self._shard(self._files[name]).tensor(name)

    def names(self, prefix: str = "") -> list[str]:
        """The tensors whose names start with `prefix`."""
        return [name for name in self._files if name.startswith(prefix)]

    def was_read(self, name: str) -> bool:
        return name in self._read

    def file_of(self, name: str) -> str:
        """The shard that holds a tensor."""
        return self._files[name]

    def release(self) -> None:
        """Unmaps the files, so that what was read stops counting as this process's memory."""
        self._shards.clear()

    def path(self, filename: str) -> Path:
        """Where one of the model's files is on this machine, after any download."""
        if self._commit is not None:
            try:
                return Path(hub.hf_hub_download(self.name, filename, revision=self._commit))
            except hub_errors.EntryNotFoundError as error:
                raise FileNotFoundError(f"could not get {filename} of {self.name}") from error
        if not (path := self._folder / filename).is_file():
            raise FileNotFoundError(f"{path} is missing")
        if self._versions.setdefault(filename, found := _version(path)) != found:
            raise _changed(path)
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.path(filename)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise _unreadable(path, error) from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} should hold a JSON object; got a {type(content).__name__}")
        return content

    def has_file(self, filename: str) -> bool:
        try:
            self.path(filename)
        except FileNotFoundError:
            return False
        return True

    def _list_tensors(self) -> dict[str, str]:
        # The single file comes first, as in transformers: an index beside it is stale.
        if self.has_file(SINGLE_FILE):
            return dict.fromkeys(self._shard(SINGLE_FILE).tensors, SINGLE_FILE)
        if not self.has_file(INDEX):
            raise FileNotFoundError(
                f"found neither {SINGLE_FILE} nor {INDEX} in {self.name}; "
                "only safetensors checkpoints can be read"
            )
        if not isinstance(files := self.read_json(INDEX).get("weight_map"), dict):
            raise ValueError(f"{self.path(INDEX)} has no weight_map")
        return files

    def _shard(self, filename: str) -> "_Shard":
        if filename not in self._shards:
            self._shards[filename] = _Shard(self.path(filename))
        return self._shards[filename]


class _Shard:
    """One safetensors file, mapped into memory, since the library cannot hand FP8 to NumPy."""

    def __init__(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "numpy"):  # checks every offset against the file
                self.tensors = hub.parse_local_safetensors_file_metadata(path).tensors
        except safetensors.SafetensorError as error:
            raise _unreadable(path, error) from error
        self._path, self._version = path, _version(path)
        file = np.asarray(np.memmap(path, np.uint8, "r"))
        size = max((info.data_offsets[1] for info in self.tensors.values()), default=0)
        self._data = file[len(file) - size :]

    def tensor(self, name: str) -> np.ndarray:
        # A file that has been replaced or removed stays mapped, but one that is rewritten changes.
        now = _version(self._path)
        if now and self._version and now.inode == self._version.inode and now != self._version:
            raise _changed(self._path)
        if (info := self.tensors.get(name)) is None:
            raise ValueError(f"{self._path} lacks {name}, which the index places there")
        if info.dtype not in _DTYPES:
            raise ValueError(f"{name} in {self._path} has the unsupported type {info.dtype}")
        shape = (*info.shape[:-1], info.shape[-1] // 2) if info.dtype == "F4" else info.shape
        begin, end = info.data_offsets
        return self._data[begin:end].view(_DTYPES[info.dtype]).reshape(shape)


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


def _version(path: Path) -> _Version | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


def _changed(path: Path) -> ValueError:
    return ValueError(f"{path} has changed since the checkpoint was opened; open it again")


def _download_config(name: str, revision: str | None) -> Path:
    try:
        return Path(hub.hf_hub_download(name, "config.json", revision=revision))
    except hub_errors.HFValidationError as error:
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub name") from error
    except (hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{name} is not a folder, and the Hub gave no config.json for it: {error}"
        ) from error


def _unreadable(path: Path, error: Exception) -> ValueError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the file")
    return ValueError(f"{path} is truncated or damaged; fetch it again ({error})")
