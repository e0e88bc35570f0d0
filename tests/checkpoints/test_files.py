"""Checkpoint folders as users have them, whole and broken, and what is read from them."""

import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import huggingface_hub
import jax
import numpy as np
import pytest
from support import tiny_models as tiny

from jax_megamoe.checkpoints import load_moe

INDEX = "model.safetensors.index.json"
DOWN = "model.layers.1.mlp.experts.6.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    tiny.build("deepseek_v3").save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def shards(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def assert_loads(source, original, **options):
    ours, expected = (load_moe(s, 1, quantize=False, **options)[1] for s in (source, original))
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


def test_a_home_relative_folder_of_links_with_a_byte_order_mark(original, tmp_path, monkeypatch):
    (tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "my model").mkdir(parents=True)
    for number, file in enumerate(original.iterdir()):
        mark = b"\xef\xbb\xbf" if file.suffix == ".json" else b""
        (tmp_path / "blobs" / str(number)).write_bytes(mark + file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_loads("~/snapshots/my model/", original)


def test_a_single_file_wins_over_a_stale_index(original, tmp_path):
    tiny.build("deepseek_v3").save_pretrained(tmp_path)
    shutil.copy(original / INDEX, tmp_path)
    assert_loads(tmp_path, original)


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_config_json_may_name_the_weights(original, folder, tmp_path, named):
    if named.endswith(".json"):
        (folder / INDEX).rename(folder / named)
    else:
        tiny.build("deepseek_v3").save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").rename(folder / named)
    tiny.write_tensors(folder, {"stale": tiny.torch.ones(1)})
    tiny.edit_config(folder, lambda config: config.update(transformers_weights=named))
    assert_loads(folder, original)


@pytest.mark.parametrize(
    "name", [DOWN, DOWN.replace(".6.", ".0."), "model.layers.1.mlp.gate.weight"]
)
def test_a_tensor_in_an_unknown_form_is_not_called_missing(tmp_path, name):
    tiny.build("deepseek_v3").save_pretrained(tmp_path)
    tensors, stem = tiny.read_tensors(tmp_path), name.removesuffix(".weight")
    tensors[f"{stem}.qweight"] = tensors.pop(name).int()
    tiny.write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=rf"{stem} in a form that .*{stem}\.qweight \(I32, \["):
        load_moe(tmp_path, 1)


def test_arrays_do_not_change_with_the_file(original, folder):
    _, arrays = load_moe(folder, 1, quantize=False)
    for shard in set(shards(folder).values()):
        with (folder / shard).open("r+b") as file:
            file.write(bytes((folder / shard).stat().st_size))
    jax.tree.map(np.testing.assert_array_equal, arrays, load_moe(original, 1, quantize=False)[1])


def test_a_hub_name_fetches_the_layers_shards_from_one_commit(original, monkeypatch):
    requests = []

    def download(repo, filename, *, revision):
        requests.append((filename, revision))
        if not (original / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(original / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads("someone/tiny", original, revision="v2")
    assert requests[0] == ("config.json", "v2")
    assert {revision for _, revision in requests[1:]} == {original.name}
    fetched = {name for name, _ in requests if name.startswith("model-")}
    needed = {file for name, file in shards(original).items() if ".layers.1.mlp." in name}
    assert fetched == needed < set(shards(original).values())


PROCESS = """
import sys
import jax
import numpy as np
from jax_megamoe.checkpoints import load_moe

port, rank, folder = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(f"localhost:{port}", 2, int(rank), initialization_timeout=100)
with jax.set_mesh(mesh := jax.make_mesh((2,), ("ep",))):
    load_moe(folder, 1, mesh=mesh)
    _, arrays = load_moe(folder, 1, mesh=mesh, quantize=True)
np.save(f"{folder}/scale.npy", arrays["down_scale"].addressable_data(0))
"""


def test_each_process_reads_only_its_own_experts(original, tmp_path):
    tiny.build("deepseek_v3").save_pretrained(tmp_path)
    tensors, files = tiny.read_tensors(tmp_path), {}
    for name in tensors:
        expert = re.search(r"\.experts\.(\d)\.", name)
        files[name] = f"rank{int(expert[1]) // 4}.safetensors" if expert else "common.safetensors"
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]

    commands = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        shutil.copy(original / "config.json", folder)
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
        for file in ("common.safetensors", f"rank{rank}.safetensors"):
            shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
            tiny.safetensors_torch.save_file(shard, folder / file)
        commands.append([sys.executable, "-c", PROCESS, str(port), str(rank), folder])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(subprocess.run, check=True, timeout=200), commands))

    scales = np.concatenate([np.load(tmp_path / str(rank) / "scale.npy") for rank in range(2)])
    np.testing.assert_array_equal(scales, load_moe(original, 1, quantize=True)[1]["down_scale"])


def truncate(size):
    return lambda path: path.write_bytes(path.read_bytes()[:size])


def lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda path: path.unlink(), FileNotFoundError, "is missing"),
        (truncate(-1), ValueError, "is truncated or damaged"),
        (truncate(20), ValueError, "is truncated or damaged"),
        (truncate(0), ValueError, "is truncated or damaged"),
        (lfs_pointer, ValueError, "is a Git LFS pointer"),
    ],
    ids=["missing", "last byte", "in the header", "empty", "git-lfs"],
)
@pytest.mark.parametrize("kind", ["shard", "config.json"])
def test_a_broken_file_is_named(folder, kind, damage, error, message):
    path = folder / (shards(folder)[DOWN] if kind == "shard" else kind)
    path.write_bytes(path.read_bytes().rstrip(b"\n") if kind != "shard" else path.read_bytes())
    damage(path)
    with pytest.raises(error, match=f"{path.name} {message}"):
        load_moe(folder, 1, quantize=False)


def test_a_tensor_that_the_index_lacks_or_misplaces_is_named(folder):
    files = shards(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": files | {DOWN: min(files.values())}}))
    with pytest.raises(ValueError, match=f"{min(files.values())} lacks {DOWN}"):
        load_moe(folder, 1, quantize=False)
    del files[DOWN]
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ValueError, match=f"no weights for {DOWN.removesuffix('.weight')}"):
        load_moe(folder, 1, quantize=False)


def test_what_is_not_a_checkpoint_folder(folder):
    with pytest.raises(FileNotFoundError, match=r"config\.json is not a folder"):
        load_moe(str(folder / "config.json"), 1)
    with pytest.raises(FileNotFoundError, match="typo is not a folder"):
        load_moe(folder / "typo", 1)
    with pytest.raises(FileNotFoundError, match="typo is neither a folder nor a Hub name"):
        load_moe(str(folder / "typo"), 1)
    (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="only safetensors checkpoints"):
        load_moe(folder, 1)


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (0, ValueError, r"layer 0 .* is dense: it has model.layers.0.mlp.gate_proj.weight"),
        (2, ValueError, "no router for layer 2.*num_hidden_layers=2"),
        (-1, ValueError, "no router for layer -1.*counted from 0"),
        ("1", TypeError, "layer must be an int"),
    ],
)
def test_a_layer_without_experts(original, layer, error, message):
    with pytest.raises(error, match=message):
        load_moe(original, layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(model_type="llama"), "model_type 'llama'.*granitemoe, mixtral"),
        (lambda c: c.update(hidden_act="mish"), "hidden_act 'mish'"),
        (lambda c: c.pop("hidden_size"), "config.json of .* lacks hidden_size"),
        (lambda c: c.update(moe_intermediate_size=None), "lacks moe_intermediate_size"),
        (lambda c: c.update(n_routed_experts=4), r"gate.weight has shape \(8, 256\).*\(4, 256\)"),
        (lambda c: c.update(n_shared_experts=1), "shared_experts.gate_proj.weight has shape"),
    ],
)
def test_a_config_that_does_not_fit(folder, change, message):
    tiny.edit_config(folder, change)
    with pytest.raises(ValueError, match=message):
        load_moe(folder, 1)


def test_extras_are_imported_only_by_what_needs_them(original):
    script = f"""
import sys
import jax_megamoe
assert not {{"flax", "huggingface_hub", "safetensors"}} & set(sys.modules)
from jax_megamoe.checkpoints import load_moe
load_moe({str(original)!r}, 1, quantize=False)
assert not {{"flax", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
