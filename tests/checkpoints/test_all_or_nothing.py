"""Wherever a save stops, its folder holds the old checkpoint or the new one."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest
from support import tiny_models as tiny
from support.folders import contents

from jax_megamoe.checkpoints import load_moe, save_adapters, save_moe
from jax_megamoe.checkpoints.files import Files

long = pytest.mark.long


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny.build.__wrapped__("mixtral", hidden_size=64, intermediate_size=32).bfloat16()
    model.save_pretrained(folder := tmp_path_factory.mktemp("source"), max_shard_size="100KB")
    return folder


def stopped(source, before, results, kind, how):
    """The folders that are left, of which the last is that of a whole save."""
    results.mkdir()
    script = pathlib.Path(__file__).with_name("stopped_saves.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, script, source, before, results, kind, how]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return sorted(results.iterdir(), key=lambda folder: int(folder.name))


def first_state(source, before, kind):
    config, arrays = load_moe(source, 1, lora_rank=1)
    if kind == "adapters":
        save_adapters(before, config, arrays, source, 1)
    elif kind == "new":
        before.mkdir()
    else:
        save_moe(before, config, arrays, source, 1, merge=False)
    return before


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("in place", "kill"),
        ("in place", "error"),
        ("in place", "full"),
        ("new", "kill"),
        ("adapters", "kill"),
        *(pytest.param("copy", how, marks=long) for how in ("kill", "error", "full")),
        *(pytest.param(k, h, marks=long) for k in ("new", "adapters") for h in ("error", "full")),
    ],
)
def test_a_stopped_save_leaves_the_old_files_or_the_new(source, tmp_path, kind, how):
    before = first_state(source, tmp_path / "before", kind)
    *folders, whole = stopped(
        source, before, tmp_path / "results", kind.replace("new", "copy"), how
    )
    old, new = contents(before), contents(whole)
    assert sum(old.get(name) != new[name] for name in new) > 1 and len(folders) > 5
    gate = "adapter_config.json" if kind == "adapters" else "config.json"
    for folder in folders:
        found = contents(folder)
        assert found in (old, new) or (how == "kill" and gate not in found), folder
        Files(folder, gate, None)  # as every load does
        assert contents(folder) == (new if found == new else old), folder
    assert not (whole / ".save").exists()


def test_undoing_a_killed_save_may_itself_be_killed(source, tmp_path):
    before = first_state(source, tmp_path / "before", "in place")
    killed = stopped(source, before, tmp_path / "killed", "in place", "kill")
    *_, worst = (folder for folder in killed if not (folder / "config.json").exists())
    folders = stopped(source, worst, tmp_path / "again", "recovery", "kill")
    assert len(folders) > 5
    for folder in folders:
        load_moe(folder, 0)
        assert contents(folder) == contents(before), folder

    save_moe(worst, *load_moe(source, 0), worst, 0)  # a save undoes it too
    assert set(contents(worst)) == set(contents(before))
    load_moe(shutil.move(worst, tmp_path / "moved"), range(2))
