"""DeepSeek-V3's bf16 layer at 4,096 tokens a rank, on many hosts.

With `-s`, this prints the table in docs/internals/exchange.md.
"""

import jax
import jax.numpy as jnp
import pytest
from jax import P, ShapeDtypeStruct
from support import h100

import jax_megamoe as mm
from jax_megamoe.runtime import kernel_call

GIB, TOKENS, HIDDEN, BOTH = 1 << 30, 4096, 7168, ("host", "ep")


def compiled(hosts, is_step, after=lambda y, x: y, **options):
    def array(*shape, dtype=jnp.bfloat16):
        return ShapeDtypeStruct(shape, dtype)

    def layer(x, ids, weights, experts):
        return after(mm.mega_moe(x, ids, weights, experts, axis_name=BOTH, **options), x)

    step = jax.grad(lambda *args: jnp.sum(layer(*args).astype(jnp.float32) ** 2), (0, 2, 3))
    count = hosts * 8 * TOKENS
    routing = array(count, 8, dtype=jnp.int32), array(count, 8, dtype=jnp.float32)
    experts = mm.Experts(*[array(256, 2048, HIDDEN)] * 2, array(256, HIDDEN, 2048))
    return h100.compile_for(
        h100.hosts_of_eight(hosts),
        step if is_step else layer,
        *(array(count, HIDDEN), *routing, experts),
        in_specs=P(BOTH),
        out_specs=P(BOTH),
    )


def figures(hosts, is_step, **options):
    program = compiled(hosts, is_step, **options)
    received, temporary = program.bytes_received(8 * hosts) / GIB, program.temporary_bytes / GIB
    print(f"\n{8 * hosts} ranks, {is_step=}, {options}: {received=:.2f}, {temporary=:.2f} GiB")
    return received, temporary


@pytest.mark.parametrize("hosts", [1, 8, 32])
@pytest.mark.parametrize(
    ("is_step", "most_received", "most_kept"), [(False, 1.4, 4), (True, 3.5, 7)]
)
def test_bytes_and_memory_do_not_grow_with_the_ranks(hosts, is_step, most_received, most_kept):
    received, temporary = figures(hosts, is_step)
    assert most_received / 2 < received <= most_received and temporary < most_kept


@pytest.mark.long
@pytest.mark.parametrize("hosts", [8, 32])
@pytest.mark.parametrize("is_step", [False, True])
def test_the_all_gather_grows_with_the_ranks(hosts, is_step):
    received, _ = figures(hosts, is_step, exchange="all_gather")
    passes = 5 if is_step else 2
    assert received == pytest.approx(passes * (8 * hosts - 1) * TOKENS * HIDDEN * 2 / GIB, rel=0.01)


def in_flight_across_the_kernels(hosts, max_tokens, **how):
    mesh = h100.hosts_of_eight(hosts).abstract_mesh
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=max_tokens, hidden=HIDDEN, top_k=8)
    program = compiled(hosts, **how, exchange=("all_to_all", "all_gather"), workspace=workspace)
    assert "all-to-all" in program.collectives
    return [step.in_flight for step in program.kernels if "_moe_cuda" in step.instruction.rest]


def beside_collectives(y, x):
    scattered = jax.lax.psum_scatter(x, "host", tiled=True)
    return y, jax.lax.pmean(x, "ep"), jax.lax.all_gather(x, "ep"), scattered


def test_no_collective_is_in_flight_while_the_kernel_waits_within_its_host(monkeypatch):
    one_launch = {
        "hosts": 2,
        "max_tokens": 2 * TOKENS,
        "is_step": False,
        "after": beside_collectives,
    }
    assert in_flight_across_the_kernels(**one_launch) == [()]

    monkeypatch.setattr(kernel_call, "_apart_from_collectives", lambda call, axes: call)
    assert in_flight_across_the_kernels(**one_launch) != [()], "this no longer shows the fault"


@pytest.mark.parametrize(
    "how", [{"is_step": False, "after": beside_collectives}, {"is_step": True}]
)
def test_nor_with_further_rounds_and_several_launches_in_each(how):
    assert in_flight_across_the_kernels(8, TOKENS, **how) == [(), ()]
