"""An open `Checkpoint` gives tensors of one version of a model, whatever happens to its path."""

import numpy as np
import pytest
from safetensors.numpy import save

from jax_megamoe.checkpoints import Checkpoint

INDEX = '{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'


def write_run(folder, value):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors.index.json").write_text(INDEX)
    for name in "ab":
        (folder / f"{name}.safetensors").write_bytes(save({name: np.full(value, value, "f4")}))
    return folder


def test_the_working_directory_may_change(tmp_path, monkeypatch):
    for run in (1, 2):
        write_run(tmp_path / str(run) / "out", run)
    monkeypatch.chdir(tmp_path / "1")
    checkpoint = Checkpoint("out")
    monkeypatch.chdir(tmp_path / "2")
    assert checkpoint["b"].tolist() == [1]


def test_a_link_may_be_pointed_elsewhere(tmp_path):
    (latest := tmp_path / "latest").symlink_to(write_run(tmp_path / "1", 1))
    checkpoint = Checkpoint(latest)
    latest.unlink()
    latest.symlink_to(write_run(tmp_path / "2", 2))
    assert checkpoint["b"].tolist() == [1]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_newer_run_in_the_same_folder_is_never_mixed_in(tmp_path, in_place):
    checkpoint = Checkpoint(out := write_run(tmp_path / "out", 1))
    assert checkpoint["a"].tolist() == [1]
    if not in_place:
        out.rename(tmp_path / "old")
    write_run(out, 2)
    for name in "ab" if in_place else "b":
        with pytest.raises(ValueError, match=f"{name}.safetensors has changed since"):
            checkpoint[name]
    assert in_place or checkpoint["a"].tolist() == [1]
