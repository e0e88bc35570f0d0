"""Many callers share XLA's thread pool, and the number of threads changes no bit."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.implementations import make_mesh
from support.moe_cases import random_case
from support.tolerance import assert_same_bits

import jax_megamoe as mm


def test_python_threads_call_at_once():
    cases = [random_case(seed=seed) for seed in range(12)]
    expected = [case.run("cpu") for case in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = pool.map(lambda case: case.run("cpu"), cases * 10)
        assert_same_bits(list(results), expected * 10)


def test_independent_calls_on_eight_devices_fill_the_pool():
    case = random_case(tokens=64)

    def four_calls(x, ids, weights, experts):
        return [
            mm.mega_moe(x, ids, weights * 2**i, experts, implementation="cpu") for i in range(4)
        ]

    mesh = make_mesh("cpu", (8,), ("data",), jax.sharding.AxisType.Auto)
    specs = {"in_specs": (P("data"),) * 3 + (P(),), "out_specs": P("data")}
    run = jax.jit(jax.shard_map(four_calls, mesh=mesh, **specs))
    expected = [case.but(weights=case.weights * 2**i).run("cpu") for i in range(4)]
    for _ in range(10):
        assert_same_bits(run(*case.args), expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's CPU affinity")
def test_one_thread_gives_the_same_bits_as_eight(tmp_path):
    script = f"""
import os, sys
sys.path[:] = {sys.path!r}
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np
from support.moe_cases import random_case
np.save(sys.argv[1], random_case(dtype=np.float32).run("cpu"))
"""
    command = [sys.executable, "-c", script, tmp_path / "y.npy"]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert_same_bits(np.load(tmp_path / "y.npy"), random_case(dtype=np.float32).run("cpu"))


def test_a_caller_with_a_small_stack():
    script = f"""
import functools, sys, threading
sys.path[:] = {sys.path!r}
import jax
import jax_megamoe as mm
from support.moe_formats import FORMS
jax.config.update("jax_cpu_enable_async_dispatch", False)
cases = [FORMS[name].case() for name in ("fp8", "f16", "f32 in_out")]
lhs, rhs = jax.numpy.ones((37, 20)), jax.numpy.ones((1, 20, 70))
loss = lambda rhs: mm.ragged_dot(lhs, rhs, jax.numpy.int32([37]), implementation="cpu").sum()
calls = [functools.partial(case.run, "cpu") for case in cases]
calls.append(functools.partial(jax.jit(jax.grad(loss)), rhs))
expected, results = [call() for call in calls], []
threading.stack_size(192 << 10)
thread = threading.Thread(target=lambda: results.extend(call() for call in calls))
thread.start()
thread.join()
assert all((y == wanted).all() for y, wanted in zip(results, expected, strict=True))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=environment)
