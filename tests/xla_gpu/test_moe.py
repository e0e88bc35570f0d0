"""What XLA makes of `mega_moe` for H100s, at DeepSeek-V3's size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, ShapeDtypeStruct, lax
from support import h100
from support.moe_formats import FORMS
from support.quantisers import QUANTISERS

import jax_megamoe as mm
from jax_megamoe.runtime import kernel_call

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS = 7168, 2048, 32, 8, 4
MATRIX = HIDDEN * INTERMEDIATE
MIB = 1 << 20
RANKS = P("ranks")


def tokens(count):
    return (
        ShapeDtypeStruct((count, HIDDEN), jnp.bfloat16),
        ShapeDtypeStruct((count, TOP_K), jnp.int32),
        ShapeDtypeStruct((count, TOP_K), jnp.float32),
    )


def masters(*leading):
    gate = ShapeDtypeStruct((*leading, INTERMEDIATE, HIDDEN), jnp.bfloat16)
    return mm.Experts(gate, gate, jax.eval_shape(jnp.matrix_transpose, gate))


def experts(*leading):
    return jax.eval_shape(mm.Experts.quantize, masters(*leading))


def on_ranks(with_workspace, max_tokens=128):
    sizes = {"max_tokens": max_tokens, "hidden": HIDDEN, "top_k": TOP_K}
    workspace = mm.PeerWorkspace.for_moe(h100.mesh(8).abstract_mesh, "ranks", **sizes)
    workspace = workspace if with_workspace else None
    return functools.partial(mm.mega_moe, axis_name="ranks", workspace=workspace)


def through_layers(layer, x, ids, weights, stack):
    def step(x, index):
        return x + layer(x, ids, weights, stack, layer=index), None

    return lax.scan(step, x, jnp.arange(LAYERS))[0]


def assert_only_our_kernels(program, calls, beside_them=4 * MIB):
    assert program.kernel_calls == calls
    assert not program.host_waits
    assert not program.arrays_written(at_least=MATRIX)
    assert program.temporary_bytes <= program.kernel_bytes + beside_them


@pytest.mark.parametrize("count", [1, 8192])
def test_the_layer_is_one_call(count):
    def layer(x, ids, weights, routed, shared):
        return mm.mega_moe(x, ids, weights, routed, shared=shared)

    program = h100.compile_for_one(layer, *tokens(count), experts(EXPERTS), experts(1))
    assert_only_our_kernels(program, 1)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_routing_never_makes_the_host_wait(score):
    def route(logits, bias):
        ids, weights = mm.route(
            logits, 8, score=score, choice_bias=bias, num_groups=8, top_groups=4
        )
        return ids, weights, mm.expert_counts(ids, 256), mm.load_balancing_loss(logits, ids)

    shapes = (ShapeDtypeStruct(shape, jnp.float32) for shape in [(8192, 256), (256,)])
    assert not h100.compile_for_one(route, *shapes).host_waits


def test_a_scan_over_the_layer_index_copies_no_expert():
    model = functools.partial(through_layers, mm.mega_moe)
    program = h100.compile_for_one(model, *tokens(128), experts(LAYERS, EXPERTS))
    assert_only_our_kernels(program, LAYERS)


ON_HOPPER = [name for name, form in FORMS.items() if form.on_hopper]


def in_format(name, leading, intermediate=INTERMEDIATE):
    form = FORMS[name]

    def make():
        if form.weights in QUANTISERS:  # They compute in NumPy, so one expert stands for all.
            gate = np.ones((intermediate, HIDDEN), np.float32)
            one = jax.tree.map(QUANTISERS[form.weights], mm.Experts(gate, gate, gate.T))
            return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, leading + leaf.shape), one)
        gate = jnp.zeros((*leading, intermediate, HIDDEN), jnp.bfloat16)
        if isinstance(form.weights, str):
            return mm.Experts(gate, gate, gate.mT).quantize(form.weights)
        gate = (gate if form.layout == "out_in" else gate.mT).astype(form.weights)
        return mm.Experts(gate, gate, gate.mT, layout=form.layout)

    return jax.eval_shape(make)


@pytest.mark.parametrize("name", ON_HOPPER)
def test_no_format_is_copied_or_widened(name):
    form, (x, *routing) = FORMS[name], tokens(128)
    layer = functools.partial(mm.mega_moe, compute_dtype=form.compute_dtype)
    stack = in_format(name, (LAYERS, EXPERTS))
    model = functools.partial(through_layers, layer)
    program = h100.compile_for_one(model, x.update(dtype=form.x_dtype), *routing, stack)
    assert_only_our_kernels(program, LAYERS, 8 * MIB)
    bits = 8.02 if form.weights == "int8" else form.bits  # Its rows are long here.
    assert program.argument_bytes <= 3 * LAYERS * EXPERTS * MATRIX * bits / 8 + 4 * MIB


@pytest.mark.parametrize("with_workspace", [False, True], ids=["collectives", "peers"])
@pytest.mark.parametrize("name", ["fp8", "bf16", "fp8 by bf16", "int4", "mxfp4 by e4m3"])
def test_v4_pro_on_eight_ranks_takes_under_5_gib(name, with_workspace):
    sizes = {"max_tokens": 8192, "hidden": HIDDEN, "top_k": 6}
    workspace = mm.PeerWorkspace.for_moe(h100.mesh(8).abstract_mesh, "ranks", **sizes)
    options = {"axis_name": "ranks", "workspace": workspace if with_workspace else None}

    def layer(x, ids, weights, routed, shared):
        own = {"shared": shared, "compute_dtype": FORMS[name].compute_dtype}
        return mm.mega_moe(x, ids[:, :6], weights[:, :6], routed, **options, **own)

    stacks = in_format(name, (384,), 3072), in_format(name, (1,), 3072)
    specs = {"in_specs": (RANKS, RANKS, RANKS, RANKS, P()), "out_specs": RANKS}
    program = h100.compile_for_eight(layer, *tokens(8 * 8192), *stacks, **specs)
    assert program.kernel_calls == 1
    assert program.temporary_bytes + with_workspace * workspace.nbytes <= 5 << 30


def test_a_scan_over_the_weights_copies_one_layer_at_most():
    def model(x, ids, weights, stack):
        return lax.scan(lambda x, own: (x + mm.mega_moe(x, ids, weights, own), None), x, stack)[0]

    program = h100.compile_for_one(model, *tokens(128), experts(LAYERS, EXPERTS))
    assert program.kernel_calls == LAYERS and not program.host_waits
    assert program.temporary_bytes <= program.kernel_bytes + 3 * EXPERTS * MATRIX + 4 * MIB


def test_a_result_is_never_written_over_its_tokens():
    def in_chunks(x, ids, weights, routed):
        def step(index, x):
            rows = lax.dynamic_slice_in_dim(x, 128 * index, 128)
            y = mm.mega_moe(rows, ids[:128], weights[:128], routed)
            return lax.dynamic_update_slice_in_dim(x, y, 128 * index, 0)

        return lax.fori_loop(0, 8, step, x)

    program = h100.compile_for_one(in_chunks, *tokens(1024), experts(EXPERTS), donate_argnums=0)
    assert program.kernel_calls == 8 and not program.kernels_that_update_in_place


@pytest.mark.parametrize("with_workspace", [False, True], ids=["collectives", "peers"])
def test_layers_on_eight_ranks(with_workspace):
    program = h100.compile_for_eight(
        functools.partial(through_layers, on_ranks(with_workspace)),
        *tokens(8 * 128),
        experts(LAYERS, 8 * EXPERTS),
        in_specs=(RANKS, RANKS, RANKS, P(None, "ranks")),
        out_specs=RANKS,
    )
    assert set(program.collectives) == (
        set() if with_workspace else {"all-gather", "reduce-scatter"}
    )
    gathered_tokens = 0 if with_workspace else 8 * 128 * HIDDEN
    assert_only_our_kernels(program, LAYERS, gathered_tokens + 6 * MIB)


def beside_a_mean(layer):
    return lambda *args: (layer(*args[:-1]), lax.pmean(args[-1], "ranks")[None])


def scan_beside_a_gather(layer):
    def model(x, ids, weights, routed, other):
        y = lax.scan(lambda x, _: (x + layer(x, ids, weights, routed), None), x, length=LAYERS)[0]
        return y, lax.all_gather(other, "ranks")

    return model


def under_grad(layer):
    return lambda *args: jax.value_and_grad(lambda *a: layer(*a).sum())(*args[:-1])[::-1]


def compile_with_peers(wrap, **options):
    def model(*args):
        return jax.tree.map(jnp.atleast_1d, wrap(on_ranks(True, 1024))(*args))

    other = ShapeDtypeStruct((8 * HIDDEN, HIDDEN), jnp.bfloat16)
    shapes = (*tokens(8 * 1024), experts(8 * EXPERTS), other)
    return h100.compile_for_eight(model, *shapes, in_specs=RANKS, out_specs=RANKS, **options)


def in_flight_across_the_layer(program):
    """The backward pass's grouped products wait for no peer."""
    return [step.in_flight for step in program.kernels if "_moe_cuda" in step.instruction.rest]


@pytest.mark.parametrize("wrap", [beside_a_mean, scan_beside_a_gather])
def test_no_collective_is_in_flight_across_the_peer_kernel(wrap, monkeypatch):
    program = compile_with_peers(wrap)
    assert program.collectives
    assert in_flight_across_the_layer(program) == [()]

    monkeypatch.setattr(kernel_call, "_apart_from_collectives", lambda call, axes: call)
    unguarded = in_flight_across_the_layer(compile_with_peers(wrap))
    assert unguarded != [()], "this program no longer shows the fault"


def test_nor_is_one_of_the_backward_pass():
    """Those come after the kernel in any case, since they are tied to what it keeps."""
    program = compile_with_peers(under_grad)
    assert program.collectives and in_flight_across_the_layer(program) == [()]


@pytest.mark.parametrize(
    "options",
    [
        {"xla_gpu_enable_analytical_sol_latency_estimator": False},
        {"xla_gpu_enable_latency_hiding_scheduler": True},
    ],
    ids=["no scheduler", "latency hiding"],
)
def test_nor_under_the_other_schedulers(options):
    assert [step.in_flight for step in compile_with_peers(beside_a_mean, **options).kernels] == [()]
