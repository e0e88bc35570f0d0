"""`mega_moe(..., placement=)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.exchanges import assert_close, with_gradients
from support.implementations import make_mesh
from support.moe_cases import float_experts, random_case

import jax_megamoe as mm
from jax_megamoe.moe.operands import Tokens
from jax_megamoe.moe.placement import with_places

PLACEMENT = np.array([3, 0, 7, 3, 1, 6, 2, 3, 5, 4, 0, 7], np.int32)


def small_case():
    case = random_case(32, 64, 64, dtype=np.float32).but(
        experts=float_experts(8, 64, 64, bias=True)
    )
    case.ids[::5, 0] = -1
    return case


def placed_layer(tokens=P("ep"), placements=P(), **options):  # noqa: B008
    def on_rank(x, ids, weights, placed, placement):
        return mm.mega_moe(x, ids, weights, placed, axis_name="ep", placement=placement, **options)

    mesh = make_mesh("cpu", (4,), ("ep",), jax.sharding.AxisType.Auto)
    specs = (tokens, tokens, tokens, P("ep"), placements)
    mapped = jax.shard_map(on_rank, mesh=mesh, in_specs=specs, out_specs=tokens)

    def layer(x, ids, weights, experts, placement):
        return mapped(x, ids, weights, jax.tree.map(lambda a: a[placement], experts), placement)

    return layer


@pytest.mark.parametrize("tokens", [P("ep"), P()], ids=["sharded", "replicated"])
def test_every_plan_gives_the_models_result_and_gradients_from_one_compilation(tokens):
    case, placed = small_case(), with_gradients(placed_layer(tokens))
    expected = with_gradients(mm.mega_moe)(*case.args)
    for placement in (PLACEMENT, PLACEMENT[::-1], np.arange(12, dtype=np.int32).clip(0, 7)):
        assert_close(placed(*case.args, constants=(placement,)), expected)
    assert placed._cache_size() == 1


def test_an_experts_slots_are_dealt_evenly_whatever_their_pattern():
    ids = np.tile(np.array([[3, 0], [1, 7], [2, 2]], np.int32), (30, 1))
    tokens = Tokens(None, jnp.asarray(ids), jnp.ones(ids.shape))
    places = np.asarray(with_places(tokens, jnp.asarray(PLACEMENT), 8, ()).ids)
    np.testing.assert_array_equal(PLACEMENT[places], ids)
    assert np.bincount(places.ravel()).tolist() == [10, 15, 15, 10, 30, 0, 60, 10, 0, 0, 15, 15]


def test_ranks_with_one_token_each_take_different_copies():
    def place(ids):
        tokens = Tokens(None, ids, jnp.ones(ids.shape))
        return with_places(tokens, jnp.asarray(PLACEMENT), 8, ("ep",)).ids

    places = jax.vmap(place, axis_name="ep")(jnp.full((6, 1, 1), 3))
    assert sorted(places.ravel().tolist()) == [0, 0, 3, 3, 7, 7]


@pytest.mark.parametrize("num_experts", [8, None])
def test_a_token_whose_expert_has_no_place_is_nan(num_experts):
    case, layer = small_case(), jax.jit(placed_layer(num_experts=num_experts))
    expected = np.asarray(mm.mega_moe(*case.args))
    for lost, instead in [(7, 0), (2, -1), (3, 99)]:
        y = np.asarray(layer(*case.args, np.where(np.equal(PLACEMENT, lost), instead, PLACEMENT)))
        needs_it = (case.ids == lost).any(axis=1)
        assert needs_it.any() and np.isnan(y[needs_it]).all()
        np.testing.assert_allclose(y[~needs_it], expected[~needs_it], atol=2e-5)


def test_ids_past_num_experts_are_skipped():
    case = small_case()
    case.ids[1::3, 1] = [8, 11, 12, 2**31 - 1] * 2 + [9] * 3
    placed = jax.tree.map(lambda a: a[PLACEMENT], case.experts)
    y = mm.mega_moe(*case.args[:3], placed, placement=PLACEMENT.tolist(), num_experts=8)
    np.testing.assert_allclose(y, mm.mega_moe(*case.args), atol=2e-5)


@pytest.mark.parametrize(
    ("placement", "num_experts", "message"),
    [
        ([0, 1, 2, 3, 4, 5, 7, 7], None, r"no place for experts \[6\]"),
        ([0, 1, 2, 3, 4, 5, 6, 6], 8, r"no place for experts \[7\]"),
        ([0, 1, 2, 3, 4, 5, 6, -1], None, "names expert -1"),
        ([0, 1, 2, 3, 4, 5, 6, 2**32], None, "names expert 4294967296"),
        ([0, 1, 2, 3, 4, 5, 6, 7], 7, "names expert 7"),
        ([0, 1, 2, 3, 4, 5, 6, 7], 9, "num_experts is 9, but placement has 8 places"),
        ([0, 1, 2], None, "each of the 8 places"),
        (np.arange(8.0), None, "placement must be integers"),
    ],
)
def test_bad_placements(placement, num_experts, message):
    layer = functools.partial(mm.mega_moe, placement=placement, num_experts=num_experts)
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(layer, *small_case().args)


def test_a_placement_that_differs_between_ranks_is_refused():
    with pytest.raises(ValueError, match="Every rank needs the whole placement"):
        jax.eval_shape(placed_layer(placements=P("ep")), *small_case().args, PLACEMENT)
