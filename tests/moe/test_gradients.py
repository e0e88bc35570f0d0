"""jax.grad through mega_moe, each element against the straight-through oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import tolerance
from support.bounded import Bounded
from support.implementations import ALL, PLATFORMS, SM90, make_mesh
from support.moe_cases import (
    Case,
    assert_gradient,
    float_experts,
    random_case,
    stack,
    to_numpy,
)
from support.moe_formats import FORMS
from support.sharded_moe import sharded_layer

import jax_megamoe as mm

FP8 = jnp.float8_e4m3fn
DY = np.random.default_rng(1).standard_normal((24, 192)).astype(jnp.bfloat16).astype(np.float32)

on_each_platform = pytest.mark.parametrize("platform", PLATFORMS)
float_and_fp8 = pytest.mark.parametrize("compute_dtype", [None, FP8], ids=["float", "fp8"])
ACTIVATIONS = [mm.SwiGLU(), mm.SwiGLU(1.5, 1.702, 1), mm.GeGLU(), mm.SiTU(1.5, 2)]


def masters(**changes):
    """Float experts. Some slots are skipped, one token repeats an expert, and one is unused."""
    case = random_case(24, 192, 64, 8, 3, dtype=np.float32)
    case.ids[0], case.ids[1], case.ids[2:][case.ids[2:] == 5] = [-1, 8, 2], 4, 0
    routed, shared = float_experts(8, 192, 64, bias=True), float_experts(1, 192, 192, bias=True)
    return case.but(experts=routed, shared=shared).but(**changes)


def layer_of(case, **options):
    options |= {"activation": case.activation, "compute_dtype": case.compute_dtype}
    return lambda *args: mm.mega_moe(*args[:4], shared=args[4], **options)


def gradients(layer, case):
    """With respect to x, the routing weights, the experts and the shared experts."""
    gradient = jax.grad(lambda *args: (layer(*args) * DY).sum(), (0, 2, 3, 4))
    return jax.jit(gradient)(*case.args, case.shared)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_oracle_agrees_with_autodiff_of_a_dense_formula(activation):
    def dense(x, ids, weights, experts, shared):
        def every(e):
            gate = jnp.einsum("th,eih->tei", x, e.gate) + e.gate_bias
            up = jnp.einsum("th,eih->tei", x, e.up) + e.up_bias
            return jnp.einsum("tei,ehi->teh", activation(gate, up), e.down) + e.down_bias

        chosen = jax.nn.one_hot(ids, len(experts.gate)) * weights[..., None]
        return (chosen.sum(1)[..., None] * every(experts)).sum(1) + every(shared).sum(1)

    case = masters(activation=activation)
    case.check_gradients(gradients(dense, case), DY, "cpu")


@on_each_platform
@float_and_fp8
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference(platform, compute_dtype, activation):
    case = masters(activation=activation, compute_dtype=compute_dtype)
    actual = gradients(layer_of(case, implementation="reference"), case)
    case.check_gradients(actual, DY, tolerance.reference_on(platform))


@pytest.mark.parametrize("implementation", ALL[1:])
def test_gradients_reach_master_weights_through_fp8(implementation):
    case = masters(compute_dtype=FP8)
    actual = gradients(layer_of(case, implementation=implementation), case)
    case.check_gradients(actual, DY, implementation)


@on_each_platform
def test_masters_that_lie_in_out_get_their_gradients_so(platform):
    """The shared expert is square, so only the values can show a transpose."""
    case, form = masters(compute_dtype=FP8), FORMS["f32 in_out"]
    case = case.but(experts=form.experts(8, 192, 64), shared=form.experts(1, 192, 192))
    case.check_gradients(gradients(layer_of(case), case), DY, platform)


@on_each_platform
def test_a_float32_backward_pass_rounds_a_bfloat16_gradient_once(platform):
    case = masters()
    case.x = case.x.astype(jnp.bfloat16)
    case.check_gradients(gradients(layer_of(case), case), DY, platform)


@on_each_platform
def test_frozen_fp8_experts_pass_gradients_to_x_and_the_router(platform):
    """The loss is so small that an FP8 cotangent would round to zero."""
    case = masters()
    case.experts, case.shared = to_numpy((case.experts.quantize(), case.shared.quantize()))
    tiny = np.float32(1e-8) * DY

    def loss(x, weights):
        return (layer_of(case)(x, case.ids, weights, case.experts, case.shared) * tiny).sum()

    dx, dweights = jax.jit(jax.grad(loss, (0, 1)))(case.x, case.weights)
    wanted_dx, wanted_dweights, *_ = case.expected_gradients(Bounded.exactly(tiny), platform)
    assert_gradient(dx, case.x, wanted_dx)
    assert_gradient(dweights, case.weights, wanted_dweights)


@on_each_platform
@float_and_fp8
def test_gradients_have_the_dtypes_of_their_inputs(platform, compute_dtype):
    case = masters(compute_dtype=compute_dtype)
    floats = {name: getattr(case, name) for name in ("x", "weights", "experts", "shared")}
    case = case.but(**jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), floats))
    case.check_gradients(gradients(layer_of(case), case), DY, platform)


@on_each_platform
def test_what_is_skipped_gets_and_gives_no_gradient(platform):
    case = masters(shared=None)
    case.ids[0], case.x[0], case.weights[0] = -1, np.nan, np.nan
    dx, dweights, dexperts, _ = actual = gradients(layer_of(case), case)
    case.check_gradients(actual, DY, platform)
    assert not dx[0].any() and not dweights[0].any()
    for leaf in jax.tree.leaves(dexperts):
        assert leaf[4].any() and not leaf[5].any()


@on_each_platform
@pytest.mark.parametrize(
    ("tokens", "check_vma"),
    [(P(("dp", "ep")), True), (P("dp"), True), (P("ep"), False), (P(), False)],
    ids=str,
)
def test_over_xlas_collectives(platform, tokens, check_vma):
    case, mesh = masters(), make_mesh(platform, (2, 4), ("dp", "ep"), AxisType.Auto)
    layer = sharded_layer(mesh, tokens=tokens, check_vma=check_vma)
    case.check_gradients(gradients(layer, case), DY, platform)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("with_workspace", [False, True], ids=["collectives", "peers"])
def test_fp8_on_both_paths_with_remat(implementation, with_workspace):
    case, mesh = masters(compute_dtype=FP8), make_mesh(implementation, (4,), ("ep",), AxisType.Auto)
    sizes = {"max_tokens": 6, "hidden": 192, "top_k": 3}

    def squared(layer, *args):  # Its backward pass needs the layer's result again.
        return jax.checkpoint(lambda *args: layer(*args) ** 2)(*args)

    with mm.PeerWorkspace.for_moe(mesh, "ep", **sizes, timeout_s=60) as peers:
        options = {"workspace": peers if with_workspace else None, "compute_dtype": FP8}
        layer = functools.partial(sharded_layer, mesh, implementation=implementation, **options)
        y = np.asarray(layer()(*case.args, case.shared))
        actual = to_numpy(gradients(layer(body=squared), case))
    case.check(y, implementation, partial_sums=0 if with_workspace else 4)
    case.check_gradients(actual, 2 * y * DY, implementation)


@on_each_platform
@float_and_fp8
def test_scan_over_stacked_layers(platform, compute_dtype):
    case = masters(compute_dtype=compute_dtype)
    layers = [case.experts, float_experts(8, 192, 64, bias=True, seed=1)]

    def loss(x, weights, stacked):
        def step(x, layer):
            return x + layer_of(case, layer=layer)(x, case.ids, weights, stacked, None) / 8, x

        y, inputs = lax.scan(jax.checkpoint(step), x, jnp.arange(2))
        return (y * DY).sum(), inputs

    gradient = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))
    (dx, dweights, dstacked), inputs = to_numpy(gradient(case.x, case.weights, stack(layers)))

    wanted_dx, wanted_dweights = Bounded.exactly(DY), Bounded.zeros(dweights.shape)
    for i in (1, 0):
        one = Case(inputs[i], case.ids, case.weights, layers[i], compute_dtype=compute_dtype)
        wanted = one.expected_gradients(wanted_dx * Bounded.exactly(1 / 8), platform)
        wanted_dx, wanted_dweights = wanted_dx + wanted[0], wanted_dweights + wanted[1]
        wanted_dx = wanted_dx.widened(2**-24)
        assert_gradient(jax.tree.map(lambda leaf, i=i: leaf[i], dstacked), layers[i], wanted[2])
    assert_gradient(dx, case.x, wanted_dx)
    assert_gradient(dweights, case.weights, wanted_dweights)


@on_each_platform
def test_under_vmap(platform):
    case = masters()

    def mapped(x, ids, weights, *experts):
        split = (array.reshape(4, 6, -1) for array in (x, ids, weights))
        return jax.vmap(lambda *tokens: layer_of(case)(*tokens, *experts))(*split).reshape(x.shape)

    case.check_gradients(gradients(mapped, case), DY, platform)


def test_backward_memory_follows_the_routed_rows():
    def needed(count):
        gate = jax.ShapeDtypeStruct((count, 256, 256), jnp.float32)
        experts = jax.eval_shape(mm.Experts.quantize, mm.Experts(gate, gate, gate))
        x, ids, weights, _ = random_case(2048).args
        dx = jax.grad(
            lambda x, experts: mm.mega_moe(x, ids, weights, experts).astype("float32").sum()
        )
        return jax.jit(dx).lower(x, experts).compile().memory_analysis().temp_size_in_bytes

    assert needed(256) <= 1.1 * needed(8)
