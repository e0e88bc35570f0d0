"""A Hugging Face checkpoint, fetched and read only when a tensor is asked for."""

import functools
import os
from pathlib import Path

import numpy as np

from jax_megamoe.checkpoints.declarations import Declarations
from jax_megamoe.checkpoints.files import Files
from jax_megamoe.checkpoints.shards import Raw, Shard

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Checkpoint(Files):
    """A model in safetensors form, in a folder or on the Hugging Face Hub.

    `checkpoint.config` is its config.json as a dict. `checkpoint[name]` is a tensor, as a read-only
    NumPy array whose parts are read from disk as you use them. `name in checkpoint` tests for one.

    Example:
        >>> checkpoint = Checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
        >>> checkpoint.config["hidden_size"], checkpoint["model.norm.weight"].shape
        (1024, (1024,))
    """

    def __init__(self, repo_or_folder: str | os.PathLike, *, revision: str | None = None) -> None:
        super().__init__(repo_or_folder, CONFIG, revision)
        self.revision = revision
        self.config = self.read_json(CONFIG)
        self._shards: dict[str, Shard] = {}
        self._read: set[str] = set()
        listing = self._listing()
        self.index = listing if listing.endswith(".json") else None
        if self.index is None:
            self._files = dict.fromkeys(self.shard(listing).tensors, listing)
        else:
            self._files = self.read_json(listing).get("weight_map", ())
        if not isinstance(self._files, dict):
            raise ValueError(f"{self.path(listing)} has no weight_map")

    path = Files.path  # so that the API reference lists it

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        """A read-only view of a tensor. Only the parts that are used are read from disk."""
        self._read.add(name)
        return self.raw(name).array(f"{name} in {self.name}")

    def names(self, prefix: str = "") -> list[str]:
        """The tensors whose names start with `prefix`."""
        return [name for name in self._files if name.startswith(prefix)]

    def was_read(self, name: str) -> bool:
        return name in self._read

    def file_of(self, name: str) -> str:
        """The shard that holds a tensor."""
        if name not in self:
            raise ValueError(f"{self.name} has no tensor {name}")
        return self._files[name]

    def release(self) -> None:
        """Unmaps the files, so that what was read stops counting as this process's memory."""
        self._shards.clear()

    def shard(self, filename: str) -> Shard:
        if filename not in self._shards:
            self._shards[filename] = Shard.read(self.path(filename))
        self._check_version(filename, is_mapped=True)
        return self._shards[filename]

    def raw(self, name: str) -> Raw:
        if name not in (tensors := self.shard(file := self.file_of(name)).tensors):
            raise ValueError(f"{self.folder / file} lacks {name}, which the index places there")
        return tensors[name]

    @functools.cached_property
    def declarations(self) -> Declarations:
        return Declarations(self, self.config)

    def shard_files(self) -> list[str]:
        return [self._inside(self.index, file) for file in sorted(set(self._files.values()))]

    def _listing(self) -> str:
        """The file that transformers starts from. An index beside the single file is stale."""
        if (named := self.config.get("transformers_weights")) is not None:
            if not str(named).endswith((".safetensors", ".safetensors.index.json")):
                raise ValueError(
                    f"{CONFIG} of {self.name} has transformers_weights {named!r}; only safetensors "
                    "checkpoints can be read"
                )
            return self._inside(CONFIG, named)
        if found := next(filter(self.has_file, (SINGLE_FILE, INDEX)), None):
            return found
        raise FileNotFoundError(
            f"found neither {SINGLE_FILE} nor {INDEX} in {self.name}; "
            "only safetensors checkpoints can be read"
        )

    def _inside(self, listing: str | None, file: str) -> str:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{listing} of {self.name} names {file}, outside its folder")
        return file
