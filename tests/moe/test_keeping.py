"""Under `grad` the forward pass keeps gate and up, unless `jax.checkpoint` says otherwise."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support.exchanges import assert_close, assert_same_bits, routings, small_case, with_gradients
from support.implementations import ALL, SM90, make_mesh
from support.moe_cases import float_experts, random_case, to_numpy
from support.sharded_moe import sharded_layer

import jax_megamoe as mm

BY_NAME = jax.checkpoint_policies.save_only_these_names("moe_gate_up")


def in_bf16(tree):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), tree)


def bf16_case():
    case = random_case(24, 128, 64)
    case.ids[0], case.ids[1] = -1, 3
    routed, shared = float_experts(8, 128, 64, bias=True), float_experts(2, 128, 128)
    return case.but(experts=in_bf16(routed), shared=in_bf16(shared))


def step_of(layer):
    return jax.value_and_grad(lambda *args: jnp.sin(layer(*args)).sum(dtype=jnp.float32), (0, 2, 3))


@pytest.mark.parametrize(
    ("wrap", "fused", "products"),
    [
        (lambda layer: layer, 1, 2),
        (lambda layer: jax.checkpoint(layer, policy=BY_NAME), 1, 2),
        (jax.checkpoint, 1, 4),
        (lambda layer: jax.checkpoint(lambda *args: jnp.sin(layer(*args))), 2, 2),
    ],
    ids=["plain", "saved by name", "checkpoint", "checkpoint that needs y again"],
)
def test_the_calls_of_a_step(wrap, fused, products):
    """The input gradients are two products, as gate's and up's are one."""
    case = bf16_case().but(experts=in_bf16(float_experts(8, 128, 64)))
    text = jax.jit(step_of(wrap(mm.mega_moe))).lower(*case.args).compile().as_text()
    calls = collections.Counter(re.findall(r'custom_call_target="jax_megamoe_(\w+)_cpu"', text))
    assert (calls["moe"], calls["ragged_dot"], calls["ragged_outer"]) == (fused, products, 3)


def test_what_a_step_holds_between_its_passes():
    case = bf16_case()

    def held(layer):
        _, pull_back = jax.eval_shape(
            lambda x: jax.vjp(lambda x: layer(x, *case.args[1:]), x), case.x
        )
        return [leaf.dtype for leaf in jax.tree.leaves(pull_back) if leaf.shape == (24 * 2, 64)]

    assert (
        held(mm.mega_moe) == held(jax.checkpoint(mm.mega_moe, policy=BY_NAME)) == [jnp.bfloat16] * 2
    )
    assert held(jax.checkpoint(mm.mega_moe)) == []


@pytest.mark.parametrize("implementation", ALL)
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_the_result_has_the_same_bits_under_grad(implementation, format):
    case = bf16_case()
    if format:
        case.experts, case.shared = (
            to_numpy(e.quantize(format)) for e in (case.experts, case.shared)
        )

    def layer(x, ids, weights):
        options = {"shared": case.shared, "implementation": implementation}
        return mm.mega_moe(x, ids, weights, case.experts, **options)

    y, gradients = with_gradients(layer)(*case.args[:3])
    assert_same_bits(y, jax.jit(layer)(*case.args[:3]))
    dy = np.asarray(jnp.cos(case.x), float)
    again = with_gradients(jax.checkpoint(layer))(*case.args[:3])[1]
    for found in (gradients, again):
        case.check_gradients(found, dy, implementation)


def test_rows_that_overflow_are_computed_again():
    """The first chunk has its gate and up kept, and the others do not."""
    case, mesh = small_case(4 * 48), make_mesh("cpu", (4,), ("ep",), AxisType.Auto)
    sharded, alone = with_gradients(sharded_layer(mesh)), with_gradients(mm.mega_moe)
    for name, ids in routings(case, hosts=4).items():
        args = case.but(ids=ids).args
        assert_close(sharded(*args, constants=(None,)), alone(*args), why=name)


@pytest.mark.parametrize("implementation", SM90)
def test_a_kernel_with_peers_keeps_them_too(implementation):
    case, mesh = bf16_case(), make_mesh(implementation, (4,), ("ep",), AxisType.Auto)
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=6, hidden=128, top_k=2) as workspace:
        layer = sharded_layer(mesh, workspace=workspace, implementation=implementation)
        step = with_gradients(layer)
        assert "composed" not in mm.explain(step, *case.args, case.shared)
        for ids in (case.ids, case.ids % 2):
            one = case.but(ids=ids)
            y, gradients = to_numpy(step(*one.args, one.shared))
            assert_same_bits(y, layer(*one.args, one.shared))
            one.check_gradients(gradients, np.asarray(jnp.cos(one.x), float), implementation)


@pytest.mark.parametrize("implementation", SM90)
def test_two_gathers_do_not_take_a_kernels_rows_for_their_own(implementation):
    both, case = ("host", "ep"), bf16_case()
    mesh = make_mesh(implementation, (2, 2), both, AxisType.Auto)
    with mm.PeerWorkspace.for_moe(mesh, both, max_tokens=6, hidden=128, top_k=2) as workspace:
        options = {"workspace": workspace, "implementation": implementation}
        step = with_gradients(sharded_layer(mesh, both, exchange=(None, None), **options))
        _, gradients = to_numpy(step(*case.args[:3], constants=(case.experts, case.shared)))
    case.check_gradients(gradients, np.asarray(jnp.cos(case.x), float), implementation)


def test_a_gradient_for_each_example_still_has_one_forward_call():
    case = small_case(8)
    each = jax.vmap(step_of(mm.mega_moe), (0, 0, 0, None))
    assert "mega_moe of float32[8, 64]" in mm.explain(each, *case.args)
    _, (dx, dweights, _) = jax.jit(each)(*case.args)
    assert_close((dx, dweights), jax.jit(step_of(mm.mega_moe))(*case.args)[1][:2])


def test_debug_nans_names_a_nan_that_the_layer_makes():
    case = small_case(8)
    case.experts = jax.tree.map(lambda leaf: leaf * np.inf, case.experts)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        mm.mega_moe(*case.args)


def test_the_value_of_a_vjp_can_be_differentiated_again():
    case = small_case(8)

    def loss(x):
        return jnp.sin(mm.mega_moe(x, *case.args[1:])).sum()

    dx = jax.jit(jax.grad(lambda x: jax.vjp(loss, x)[0]))(case.x)
    assert_close(dx, jax.jit(jax.grad(loss))(case.x))


@pytest.mark.parametrize("implementation", ["cpu", "interpret"])
def test_debug_nans_finds_none_in_kept_rows_that_no_slot_takes(implementation):
    case = bf16_case()
    case = case.but(ids=np.where(case.ids % 2, case.ids, -1))

    def loss(x):
        y = mm.mega_moe(x, *case.args[1:], implementation=implementation)
        return y.astype(jnp.float32).sum()

    with jax.debug_nans(True):
        assert np.any(jax.grad(jax.jit(loss))(case.x))
