"""Importing the package, and living without a native module or with the wrong GPU."""

import pathlib
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jax_megamoe as mm
from jax_megamoe.runtime import choice, native


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300)


def test_importing_starts_no_backend_sets_no_option_and_loads_no_extra():
    run_python("""
import sys, jax
before = dict(jax.config.values)
import jax_megamoe
assert dict(jax.config.values) == before
assert not {"flax", "huggingface_hub", "safetensors", "jax_megamoe._cuda"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
assert len(jax.devices("cpu")) == 3
""")


def test_sizing_a_workspace_for_gpus_needs_no_interpreter_and_starts_no_backend():
    run_python("""
import sys, jax, jax_megamoe as mm
mesh = jax.sharding.AbstractMesh((8,), ("ep",))
assert mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8, hidden=64, top_k=2).nbytes > 0
assert "jax_megamoe._interpret" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
""")


def test_the_reference_runs_when_no_native_module_loads():
    printed = run_python("""
import importlib.abc, sys

class Broken(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name in ("jax_megamoe._cpu", "jax_megamoe._cuda", "jax_megamoe._interpret"):
            raise ImportError("undefined symbol: example")

sys.meta_path.insert(0, Broken())
import jax.numpy as jnp, jax_megamoe as mm
from jax_megamoe.runtime import native
w = jnp.eye(64)[None]
experts = mm.Experts(w, w, w).quantize()
y = mm.mega_moe(jnp.ones((1, 64)), jnp.zeros((1, 1), int), jnp.ones((1, 1)), experts)
print(f"{y[0, 0]:.2f}", native.why_unavailable("cpu"))
""")
    assert printed.strip() == "0.73 its native module does not load: undefined symbol: example"


@pytest.mark.parametrize(
    ("implementation", "advice"), [("cpu", "outside its checkout"), ("cuda", "MEGAMOE_CUDA=OFF")]
)
def test_a_missing_module_is_blamed_on_its_likely_cause(monkeypatch, implementation, advice):
    monkeypatch.setitem(sys.modules, f"jax_megamoe._{implementation}", None)
    assert advice in native._register.__wrapped__(implementation)


def test_a_handler_newer_than_jaxlib_is_not_registered(monkeypatch):
    monkeypatch.setattr(native, "_running_ffi_version", lambda: (0, 1))
    assert "but jaxlib has 0.1" in native._register.__wrapped__("cpu")


@pytest.mark.parametrize(
    ("capability", "driver", "reason"),
    [
        ("8.0", 13000, "needs a Hopper GPU"),
        ("9.0", 12080, "supports only CUDA 12"),
        ("9.0", 13020, None),
    ],
)
def test_the_gpu_and_its_driver_are_checked(monkeypatch, capability, driver, reason):
    gpu = types.SimpleNamespace(compute_capability=capability, device_kind="a GPU")
    monkeypatch.setattr(choice, "cuda_devices", lambda: [gpu])
    monkeypatch.setattr(native.load("cuda"), "runtime_version", 13000)
    monkeypatch.setattr(native.load("cuda"), "driver_version", lambda: driver)
    found = choice.why_not_here("cuda", "cuda")
    assert found is None if reason is None else reason in found


def ragged_dot_in_groups(group, depth, implementation):
    """Returns the product and the truth. Each group has another scale, and every sum is exact."""
    scales = 1 + np.arange(-(-depth // group), dtype=np.float32) * np.ones((1, 16, 1), np.float32)
    rhs = mm.QArray(np.ones((1, 16, depth), np.int8), scales % 4, block=(1, group))
    lhs, sizes = jnp.ones((1, depth), jnp.bfloat16), np.int32([1])
    options = {"preferred_element_type": jnp.float32, "implementation": implementation}
    y = mm.ragged_dot(lhs, rhs, sizes, transpose_rhs=True, **options)
    return y, mm.dequantize(rhs).sum(-1)


@pytest.mark.parametrize("implementation", ["cpu", "interpret"])
@pytest.mark.parametrize(("group", "depth", "seen"), [(16, 32, 16), (48, 96, 16), (63, 128, 1)])
def test_the_reader_refuses_a_group_that_kernels_cannot_take(implementation, group, depth, seen):
    """By the shape of its scales alone, a group of 48 in 96 would pass for one of 64."""
    with pytest.raises(NotImplementedError, match=f"a multiple of 32, and rhs has {seen} or"):
        ragged_dot_in_groups(group, depth, implementation)


@pytest.mark.parametrize(("group", "depth"), [(96, 192), (64, 160), (48, 48), (16, 16)])
def test_the_reader_takes_any_multiple_of_32_and_any_whole_row(group, depth):
    np.testing.assert_array_equal(*ragged_dot_in_groups(group, depth, "cpu"))


def test_the_package_declares_its_types():
    assert pathlib.Path(mm.__file__).with_name("py.typed").exists()


def test_the_interpreter_may_load_before_any_backend_has_started():
    printed = run_python("""
import jax.numpy as jnp, jax_megamoe as mm
from jax_megamoe.runtime import interpreter
with interpreter.schedule(1):
    x = jnp.ones((16, 16), jnp.bfloat16)
    print(float(mm.matmul(x, x, implementation="interpret")[0, 0]))
""")
    assert printed == "16.0\n"
