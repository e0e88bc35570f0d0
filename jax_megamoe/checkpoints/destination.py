"""What a save may replace in its folder, and the files that make a copy complete.

Each shard that a save rewrites notes in its header which tensors it changed, and in what precision
the block held them. Any other program that rewrites the shard drops that note, as it should.
"""

import fnmatch
import functools
import json
import os
import shutil
from collections.abc import Container, Iterator
from pathlib import Path

import huggingface_hub as hub

from jax_megamoe.checkpoints import adapters
from jax_megamoe.checkpoints.checkpoint import CONFIG, Checkpoint
from jax_megamoe.checkpoints.files import version
from jax_megamoe.checkpoints.model_config import differing_keys
from jax_megamoe.checkpoints.tensors import Change
from jax_megamoe.checkpoints.transaction import Transaction
from jax_megamoe.layers.moe.origin import Origin

SAVED = "jax_megamoe.saved"

# A model's weights in any form. Copied along, they would stand beside the tuned ones, untuned.
_WEIGHTS = (
    *("model.safetensors*", "model-*.safetensors*", "model.*.safetensors*", "consolidated*"),
    *("pytorch_model*", "tf_model*", "flax_model*", "*.gguf", "*.onnx", "*.onnx_data"),
)
_FOLDERS_OF_WEIGHTS = ("original/*", "metal/*", "checkpoint-*/*")
_NOT_COPIED = (*_WEIGHTS, *_FOLDERS_OF_WEIGHTS, *adapters.FILES, ".*", "optimizer.*")


def writable(folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    for parent in (path, *path.parents):
        if parent.name.startswith("models--") and (parent / "snapshots").is_dir():
            raise ValueError(
                f"{folder} is in the Hub's cache, where every program would take what is saved for "
                "the published model: choose another folder"
            )
    if path.exists() and not path.is_dir():
        raise FileExistsError(
            f"{folder} is a file, and a save writes a folder: choose another name"
        )
    return path


def model_in(folder: Path, source: Checkpoint) -> Checkpoint | None:
    """The checkpoint that the folder holds, if it holds any weights."""
    if source.folder == folder:
        return source
    names = {path.name for path in folder.iterdir()}
    if not (_matching(names, _WEIGHTS) or any((folder / f).exists() for f in source.shard_files())):
        if CONFIG not in names:
            return None
        if not differing_keys(json.loads((folder / CONFIG).read_bytes()), source.config):
            return None
    try:
        return Checkpoint(folder)
    except (FileNotFoundError, ValueError) as error:
        raise _holds_another(folder, source, str(error)) from error


def check_is_copy(
    held: Checkpoint, source: Checkpoint, own: Container[str], keys: set[str]
) -> None:
    """Raises unless `held` is `source`, but for what saves have changed.

    The tensors in `own`, and these `keys` of config.json, are about to be written.
    """
    different = differing_keys(held.config, source.config)
    if odd := [key for key in different if key.split(".")[-1] not in keys]:
        raise _holds_another(held.folder, source, f"their {CONFIG} differ in {odd[0]}")
    if odd := sorted(set(held.names()) ^ set(source.names())):
        raise _holds_another(held.folder, source, f"only one of them has {odd[0]}")
    notes = functools.cache(notes_of)
    for name in held.names():
        if name in notes(held, held.file_of(name)) and (
            name in own or name not in notes(source, source.file_of(name))
        ):
            continue
        if not held.raw(name).equals(source.raw(name)):
            raise _holds_another(held.folder, source, f"they differ in {name}")


def notes_of(checkpoint: Checkpoint, file: str) -> dict[str, str]:
    """The precision of each tensor that a save has changed in a shard."""
    return json.loads(checkpoint.shard(file).metadata.get(SAVED, "{}"))


class FinerWeights:
    """Keeps a save from rounding the only copy of a tensor of `held`."""

    def __init__(self, held: Checkpoint, source: Checkpoint, origin: Origin) -> None:
        self._held, self._source, self._origin = held, source, origin

    def check(self, name: str, change: Change, notes: dict[str, str]) -> None:
        if not change.is_coarser or self._is_from_a_like_save(name, change, notes):
            return
        old = self._held.raw(name)
        if not any(name in other and other.raw(name).equals(old) for other in self._others()):
            raise FileExistsError(
                f"saving would replace {name} of {self._held.folder} by values that are rounded to "
                f"{change.precision}, and it may be the only copy: choose another folder, or keep "
                "the adapters with save_adapters"
            )

    def _is_from_a_like_save(self, name: str, change: Change, notes: dict[str, str]) -> bool:
        """An earlier step of the same run, unless the block has been read from it and rounded."""
        shard, origin = version(self._held.path(self._held.file_of(name))), self._origin
        here = origin.location == self._held.location
        was_read = here and shard is not None and shard.modified <= origin.modified
        return notes.get(name) == change.precision and not was_read

    def _others(self) -> Iterator[Checkpoint]:
        if self._source is not self._held:
            yield self._source
        if self._first_read:
            yield self._first_read

    @functools.cached_property
    def _first_read(self) -> Checkpoint | None:
        location = self._origin.location
        if location in (None, self._held.location):
            return None
        try:
            return Checkpoint(str(location), revision=self._origin.commit)
        except FileNotFoundError:
            return None


def copy_companions(transaction: Transaction, source: Checkpoint) -> None:
    """All that goes with the weights, such as the tokenizer. The folder's own files stay."""
    own = {CONFIG, source.index, *source.shard_files()}
    folder = source.folder
    if source.commit is not None:
        skipped = [*_NOT_COPIED, *source.shard_files()]
        folder = Path(
            hub.snapshot_download(source.name, revision=source.commit, ignore_patterns=skipped)
        )
    for root, folders, files in os.walk(folder, followlinks=True):
        inner = (Path(root, name) for name in folders)
        folders[:] = [p.name for p in inner if _is_companion(p, source, transaction.folder)]
        names = {Path(root, name).relative_to(folder).as_posix() for name in files} - own
        for name in sorted(names - _matching(names, _NOT_COPIED)):
            if (folder / name).is_file() and not os.path.lexists(transaction.folder / name):
                shutil.copyfile(folder / name, transaction.path(name))


def _is_companion(folder: Path, source: Checkpoint, target: Path) -> bool:
    """A folder within a model's is not, if it is hidden or holds another copy of that model."""
    loops = folder.parent.resolve().is_relative_to(real := folder.resolve())
    if folder.name.startswith(".") or real == target or loops:
        return False
    try:
        model_type = json.loads((folder / CONFIG).read_bytes())["model_type"]
    except (OSError, ValueError, LookupError, TypeError):
        return True
    return model_type != source.config.get("model_type")


def _matching(names: set[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _holds_another(folder: Path, source: Checkpoint, sign: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds another model than {source.name} ({sign}): choose another folder, or "
        "give this one as source to put the block in that model"
    )
