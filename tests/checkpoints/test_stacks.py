"""Several layers of a checkpoint as one block, and adapters on a loaded one."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from support import tiny_models as tiny
from support.implementations import make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

from jax_megamoe import linen
from jax_megamoe.checkpoints import load_moe
from jax_megamoe.checkpoints import stack as stack_module
from jax_megamoe.nnx import MoE

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, _ = tiny.inputs()
long = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.build("gpt_oss").save_pretrained(folder := tmp_path_factory.mktemp("gpt_oss"))
    return folder


@pytest.mark.parametrize(
    "quantize", [True, "mxfp4", *(pytest.param(q, marks=long) for q in (False, "int4"))]
)
def test_a_stack_holds_each_layer_as_it_loads_alone(folder, quantize, capsys):
    config, stack = load_moe(folder, [1, 0], quantize=quantize)
    assert config.num_layers == 2 and "2/2" in capsys.readouterr().err
    for index, layer in enumerate([1, 0]):
        one = {key: np.asarray(array)[index] for key, array in stack.items()}
        jax.tree.map(assert_same_bits, one, load_moe(folder, layer, quantize=quantize)[1])


@pytest.mark.parametrize("under_the_mesh", [True, pytest.param(False, marks=long)])
def test_a_stack_with_new_adapters_on_three_axes_matches_transformers(folder, under_the_mesh):
    mesh = make_mesh("cpu", (2, 2, 2), ("ep", "tp", "fsdp"))
    axes = {"mesh": mesh, "axis_name": "ep", "tensor_axis": "tp", "fsdp_axis": "fsdp"}
    with jax.set_mesh(mesh if under_the_mesh else None):
        block = MoE.from_pretrained(folder, range(2), quantize=False, lora_rank=2, **axes)
        y = block(X, layer=1)
    assert_tokens_close(y, tiny.block_output(tiny.build("gpt_oss"), 1, X), (1e-4, 1e-4))
    assert block.up.sharding.is_equivalent_to(
        jax.NamedSharding(mesh, P(None, "ep", "tp", "fsdp")), 4
    )
    assert len(nnx.state(block, nnx.LoRAParam)) == 6
    assert not np.array_equal(*np.asarray(block.up_lora_a[...]))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_4_bit_layers_are_joined_once_and_sharded(folder, monkeypatch, axis_type):
    updated, update = set(), stack_module._updated

    def record(stacks, layer, index):
        updated.update(array.dtype.name for array in stacks.values())
        return update(stacks, layer, index)

    monkeypatch.setattr(stack_module, "_updated", record)
    mesh = jax.make_mesh((2,), ("ep",), (axis_type,), devices=jax.devices("cpu")[:2])
    config, stack = load_moe(folder, range(2), quantize="int4", mesh=mesh)
    assert updated and "int4" not in updated
    for key, spec in config.specs().items():
        assert stack[key].sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), stack[key].ndim)
    jax.tree.map(assert_same_bits, stack, load_moe(folder, range(2), quantize="int4")[1])


@long
def test_the_caller_may_seed_new_adapters(folder):
    seeded = MoE.from_pretrained(folder, 0, lora_rank=2, rngs=nnx.Rngs(5)).up_lora_a[...]
    _, variables = linen.MoE.from_pretrained(folder, 0, lora_rank=2, key=nnx.Rngs(5).params())
    assert_same_bits(variables["params"]["up_lora_a"], seeded)
    assert not np.array_equal(load_moe(folder, 0, lora_rank=2)[1]["up_lora_a"], seeded)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_layers_in_unlike_floats_share_the_widest(tmp_path, dtype):
    tiny.build("mixtral").save_pretrained(tmp_path)
    tensors = tiny.read_tensors(tmp_path)
    tiny.write_tensors(tmp_path, {n: t.bfloat16() if ".0." in n else t for n, t in tensors.items()})
    _, stack = load_moe(tmp_path, range(2), dtype=dtype)
    assert (stack["router"].dtype, stack["up"].dtype) == (jnp.float32, dtype or jnp.float32)
    for layer in range(2):
        for key, array in load_moe(tmp_path, layer, dtype=dtype)[1].items():
            np.testing.assert_array_equal(stack[key][layer], array)


def test_trainable_floats_under_a_compute_dtype_are_float32(tmp_path):
    tiny.build.__wrapped__("mixtral").bfloat16().save_pretrained(tmp_path)
    narrow = {"quantize": False, "compute_dtype": jnp.float8_e4m3fn}
    assert load_moe(tmp_path, 0, **narrow)[1]["up"].dtype == jnp.float32
    assert load_moe(tmp_path, 0, **narrow, param_dtype=jnp.bfloat16)[1]["up"].dtype == jnp.bfloat16
    assert load_moe(tmp_path, 0)[1]["up"].dtype == jnp.bfloat16


def test_layers_that_differ_are_refused_by_name(tmp_path):
    tiny.build("deepseek_v4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers 0 and 1 .* hash_vocab_size is 64 and None"):
        load_moe(tmp_path, range(2))


@pytest.mark.parametrize(
    ("layer", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one layer"),
        ([0, 1.0], {}, TypeError, "an int, or a sequence of them"),
        (range(3), {}, ValueError, "no router for layer 2"),
        (0, {"num_layers": 2}, TypeError, "num_layers follows from layer"),
    ],
)
def test_bad_layers_are_named(folder, layer, options, error, message):
    with pytest.raises(error, match=message):
        load_moe(folder, layer, **options)


MEASURE = """
import re, sys, jax
from jax_megamoe.checkpoints import load_moe

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

load_moe(sys.argv[1], [0], quantize=True)  # which shows what compiling and one layer take
before = peak()
_, stack = load_moe(sys.argv[1], range(24), quantize=True)
print(peak() - before, sum(array.nbytes for array in stack.values()))
"""


@long
def test_host_memory_peaks_near_the_result(checkpoint):
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, checkpoint.name], text=True)
    growth, result = map(int, printed.split())
    assert growth < result * (1 + 2 / 24)
