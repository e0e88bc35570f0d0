"""Two processes of one program save together, and two programs save into one folder."""

import json
import pathlib
import socket

import numpy as np
import pytest
from support import compressed
from support import tiny_models as tiny
from support.children import run_two

from jax_megamoe.checkpoints import load_moe


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    tiny.build("mixtral").save_pretrained(root / "source", max_shard_size="3MB")
    tiny.build("qwen3_moe").save_pretrained(root / "uneven")
    compressed.compress(root / "uneven", compressed.preset("W4A16"), ignore=[r"re:.*ts\.[4-7]\."])
    tensors = tiny.read_tensors(root / "uneven")
    router = "model.layers.1.mlp.gate.weight"
    tiny.write_tensors(root / "uneven", tensors | {router: tensors[router].bfloat16()})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).with_name("saving_process.py")
    outputs = run_two(*([script, root, index, port] for index in range(2)))
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("saved", ["model", "adapters", "placed"])
def test_the_files_are_there_when_either_process_returns(reports, saved):
    assert [report[saved] for report in reports] == [True, True]


def test_a_failure_reaches_both_processes(reports):
    assert all("No space left" in report["error"] for report in reports)


def test_processes_whose_experts_are_stored_differently_agree_on_floats(reports):
    assert [(r["uneven"], r["uneven dtype"]) for r in reports] == [(True, "float32")] * 2


PROGRAM = """
import pathlib, sys, time
from jax_megamoe.checkpoints import load_moe, save_moe
from jax_megamoe.checkpoints.shards import Shard

root, layer = pathlib.Path(sys.argv[1]), int(sys.argv[2])
config, arrays = load_moe(root / "source", layer, lora_rank=1)
arrays |= {"up": arrays["up"] * 2, "up_lora_b": arrays["up_lora_b"] + 1}
write_shard = Shard.write
Shard.write = lambda *arguments: time.sleep(0.5) or write_shard(*arguments)
(root / f"ready {layer}").touch()
while not (root / f"ready {1 - layer}").exists():
    time.sleep(0.01)
for folder, source in ("copy", "twin"), ("source", "source"):
    save_moe(root / folder, config, arrays, root / source, layer, merge=False)
"""


def test_two_programs_that_save_at_once_both_keep_their_block(tmp_path):
    for name in ("source", "twin"):
        tiny.build("mixtral").save_pretrained(tmp_path / name)
    run_two(*(["-c", PROGRAM, tmp_path, layer] for layer in range(2)))
    for folder in ("copy", "source"):
        found = load_moe(tmp_path / folder, range(2))[1]
        np.testing.assert_array_equal(
            found["up"], 2 * load_moe(tmp_path / "twin", range(2))[1]["up"]
        )
        assert np.all(found["up_lora_b"] == 1)
