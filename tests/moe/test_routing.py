from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_megamoe as mm
from jax_megamoe.moe.routing import sparsemixer
from jax_megamoe.runtime import repeatable

SCORES = {
    "softmax": lambda z: np.exp(z - np.logaddexp.reduce(z)),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "sqrt_softplus": lambda z: np.sqrt(np.logaddexp(0, z)),
}


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def route_one_token(
    logits,
    top_k,
    score,
    renormalize=True,
    scale=1,
    choice_bias=0,
    num_groups=1,
    top_groups=1,
    group_best=2,
    choose_by="scores",
):
    scores = SCORES[score](logits.astype(np.float64))
    merit = {"scores": scores, "logits": logits}[choose_by] + choice_bias
    groups = np.split(np.arange(len(logits)), num_groups)
    groups.sort(key=lambda group: -np.sort(merit[group])[-group_best:].sum())
    ids = sorted(np.concatenate(groups[:top_groups]), key=lambda e: (-merit[e], e))[:top_k]
    return ids, scale * scores[ids] / (scores[ids].sum() if renormalize else 1)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False, "scale": 2.5},
        {"choice_bias": normal(16, seed=1) - 3, "num_groups": 4, "top_groups": 2},
        {"num_groups": 16, "top_groups": 3},
        {"num_groups": 4, "top_groups": 2, "group_best": 1},
        {
            "choice_bias": normal(16, seed=1),
            "choose_by": "logits",
            "num_groups": 2,
            "top_groups": 1,
        },
    ],
    ids=["plain", "scaled", "groups with a negative bias", "groups of one", "best", "by logits"],
)
def test_route_matches_a_token_by_token_model(score, options):
    logits = 2 * normal(2, 20, 16)
    ids, weights = jax.jit(partial(mm.route, top_k=3, score=score, **options))(logits)
    assert (ids.dtype, weights.dtype) == (jnp.int32, jnp.float32)
    ids, weights = np.asarray(ids), np.asarray(weights)
    for token in np.ndindex(2, 20):
        want_ids, want_weights = route_one_token(logits[token], 3, score, **options)
        assert list(ids[token]) == want_ids
        np.testing.assert_allclose(weights[token], want_weights, rtol=3e-6)


def test_sparsemixer_weighs_each_choice_against_its_close_rivals():
    logits = np.array([[10, 9.9, 5, -1], [0, 0, 0, 0], [np.inf, 1, -np.inf, 0]], np.float32)
    ids, weights = sparsemixer(logits, 2, 0.01)
    assert ids.tolist() == [[0, 1]] * 3
    np.testing.assert_allclose(weights, [[1 / (1 + np.exp(-0.1)), 1], [1 / 4, 1 / 3], [1, 1]], 1e-6)
    assert np.isfinite(jax.grad(lambda z: sparsemixer(z, 2, 0.01)[1].sum())(logits)).all()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False])
def test_replayed_ids_get_the_weights_of_the_present_logits(score, renormalize):
    logits = normal(4, 8)
    recorded = np.array([[7, 0, 3], [2, -1, 5], [8, 2**32 + 1, 4], [-1, -1, -5]])
    groups = {"num_groups": 2, "top_groups": 1, "choice_bias": normal(8)}
    ids, weights = mm.route(
        logits, 3, score=score, renormalize=renormalize, scale=2, topk_ids=recorded, **groups
    )
    assert ids.dtype == jnp.int32
    assert ids.tolist() == [[7, 0, 3], [2, -1, 5], [-1, -1, 4], [-1, -1, -1]]
    scores = np.array([SCORES[score](row) for row in logits])
    want = np.where(ids < 0, 0, np.take_along_axis(scores, np.asarray(ids), 1))
    want /= np.maximum(want.sum(1, keepdims=True), 1e-9) if renormalize else 1
    np.testing.assert_allclose(weights, 2 * want, rtol=3e-6)


def test_sparsemixer_replays_a_choice_that_is_no_longer_the_best():
    logits = np.array([[1, 2, 0], [0, 500, 0], [3, 2.99, 0], [1, 0, 0], [0, 0, 9]], np.float32)
    recorded = jnp.array([[0, 1], [0, 1], [-1, 0], [0, 0], [2, -1]])

    def total(logits):
        weights = sparsemixer(logits, 2, 0.01, recorded)[1]
        return weights.sum(), weights

    gradient, weights = jax.jit(jax.grad(total, has_aux=True))(logits)
    want = [[1 / (1 + np.e), 1], [0, 1], [0, 1 / (1 + np.exp(-0.01))], [1, 1], [1, 0]]
    np.testing.assert_allclose(weights, want, rtol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("options", [{}, {"num_groups": 4, "top_groups": 2}])
def test_ties_go_to_the_lower_id(options):
    logits = np.array([[1] * 8, [-0.0, -0.0, 0, 0, 0, 0, 0, 0], [0, 0, 5, 5, 5, 5, 5, 5]])
    ids, _ = jax.jit(partial(mm.route, top_k=3, **options))(logits.astype(jnp.bfloat16))
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [2, 3, 4]]


@pytest.mark.parametrize("score", SCORES)
def test_extreme_logits_keep_weights_and_gradients_finite(score):
    logits = np.array(
        [[-300, -200, -201, -400], [-np.inf] * 4, [-np.inf, 0, np.inf, -88], [90, 200, 100, 0]],
        np.float32,
    )

    def first_weights(logits):
        ids, weights = mm.route(logits, 2, score=score)
        return weights[:, 0].sum(), (ids, weights)

    gradient, (ids, weights) = jax.jit(jax.grad(first_weights, has_aux=True))(logits)
    assert ids.tolist() == [[1, 2], [0, 1], [2, 1], [1, 2]]
    np.testing.assert_allclose(np.sum(weights, axis=1), 1, rtol=1e-6)
    np.testing.assert_allclose(weights[0], route_one_token(logits[0], 2, score)[1], rtol=1e-5)
    assert np.isfinite(gradient).all()


def test_a_nan_logit_spoils_its_own_token_only():
    logits = np.array([[np.nan] * 4, [0, 1, 2, 3], [0, -np.nan, 2, 3]], np.float32)
    ids, weights = jax.jit(partial(mm.route, top_k=2))(logits)
    assert np.isnan(weights[::2]).all() and np.isfinite(weights[1]).all()
    assert ids[1].tolist() == [3, 2]


@pytest.mark.parametrize("score", SCORES)
def test_gradient_matches_finite_differences_and_skips_the_choice_bias(score):
    logits, bias, step = normal(6), 0.1 * normal(6, seed=1), 1e-5 * np.eye(6)

    def ours(logits, bias):
        return mm.route(logits, 3, score=score, choice_bias=bias)[1][0]

    def theirs(logits):
        return route_one_token(logits, 3, score, choice_bias=bias)[1][0]

    by_logits, by_bias = jax.jit(jax.grad(ours, (0, 1)))(logits, bias)
    want = [(theirs(logits + h) - theirs(logits - h)) / 2e-5 for h in step]
    np.testing.assert_allclose(by_logits, want, atol=1e-6)
    assert not np.any(by_bias)


@pytest.mark.parametrize(
    ("num_experts", "top_k", "options"),
    [
        (256, 8, {"renormalize": False, "scale": 2.3}),
        (60, 10, {"choice_bias": normal(60) / 99, "num_groups": 3, "top_groups": 2}),
        (256, 8, {"score": "sigmoid", "num_groups": 8, "top_groups": 4, "group_best": 3}),
        (33, 1, {"score": "sqrt_softplus", "renormalize": False}),
    ],
)
def test_a_token_has_the_same_bits_in_any_program(num_experts, top_k, options):
    logits = 3 * normal(1001, num_experts)
    route = partial(mm.route, top_k=top_k, **options)

    def loss(logits):
        return jnp.sum(route(logits)[1] ** 2), route(logits)

    programs = {
        "no jit": lambda: route(logits[:7]),
        "one by one": lambda: jax.jit(partial(jax.lax.map, route))(logits),
        "vmap over columns": lambda: jax.jit(jax.vmap(route, 1))(logits[:37].T),
        "constants": jax.jit(lambda: route(logits[:16])),
        "grad": lambda: jax.jit(jax.grad(loss, has_aux=True))(logits[:129])[1],
    }
    want = jax.tree.map(np.asarray, jax.jit(route)(logits))
    for name, program in programs.items():
        for got, whole in zip(program(), want, strict=True):
            np.testing.assert_array_equal(got, whole[: len(got)], name)


def test_the_weights_have_forward_and_second_derivatives():
    def weights(logits):
        return mm.route(logits, 3, renormalize=False)[1]

    def plain(logits):
        return jax.lax.top_k(jax.nn.softmax(logits), 3)[0]

    for derivative in (jax.jacfwd, jax.hessian):
        got, want = (jax.jit(derivative(f))(normal(20)) for f in (weights, plain))
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_with_one_choice_a_gradient_needs_renormalize():
    def weight(logits, **options):
        return mm.route(logits, 1, **options)[1][0]

    logits = normal(4)
    assert weight(logits) == 1
    with pytest.raises(TypeError, match="with top_k=1, renormalize must be given"):
        jax.grad(weight)(logits)
    assert not np.any(jax.grad(weight)(logits, renormalize=True))
    assert np.all(jax.grad(weight)(logits, renormalize=False))


def test_no_tokens():
    @jax.jit
    def run(logits):
        ids, weights = mm.route(logits, 2, num_groups=2, top_groups=1)
        return weights, mm.expert_counts(ids, 4), mm.load_balancing_loss(logits, ids)

    weights, counts, loss = run(np.zeros((0, 4), np.float32))
    assert (weights.shape, counts.tolist(), loss) == ((0, 2), [0] * 4, 0)


@pytest.mark.parametrize(
    ("ids", "num_experts", "want"),
    [
        (np.array([[0, 0], [-1, 3], [4, 2**31 - 1]], np.int32), 4, {0: 2, 3: 1}),
        (np.array([2**32 + 1, 2], np.int64), 4, {2: 1}),
        (np.array([255, 0], np.uint8), 300, {0: 1, 255: 1}),
    ],
)
def test_expert_counts_skips_ids_out_of_range(ids, num_experts, want):
    counts = mm.expert_counts(ids, num_experts)
    assert (counts.shape, counts.dtype) == ((num_experts,), jnp.int32)
    assert {expert: n for expert, n in enumerate(counts.tolist()) if n} == want


@pytest.mark.parametrize("score", SCORES)
def test_balancing_loss_follows_its_formula_and_ignores_padding(score):
    logits, ids = normal(12, 8), np.random.default_rng(0).integers(0, 8, (12, 2))
    scores = np.array([SCORES[score](row) for row in logits[:9]])
    probabilities = (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)
    want = 8 * np.bincount(ids[:9].ravel(), minlength=8) / 18 @ probabilities
    logits[9:], ids[9:] = np.nan, -1

    loss = partial(mm.load_balancing_loss, score=score)
    got, gradient = jax.jit(jax.value_and_grad(loss))(logits, ids)
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert np.isfinite(gradient).all() and np.all(gradient[:9]) and not np.any(gradient[9:])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_tokens_give_the_same_statistics_and_gradient(axis_type):
    def statistics(logits, axis_name=None):
        ids, weights = mm.route(logits, 2, choice_bias=normal(8), num_groups=4, top_groups=2)
        counts, total = mm.expert_counts(ids, 8), jnp.sum(weights**2)
        if axis_name:
            counts, total = jax.lax.psum((counts, total), axis_name)
        return total + mm.load_balancing_loss(logits, ids, axis_name=axis_name), counts

    def run(f, logits):
        return jax.tree.leaves(jax.jit(jax.value_and_grad(f, has_aux=True))(logits))

    logits = normal(8, 3, 8)
    want = run(statistics, logits)
    mesh = jax.make_mesh((4,), ("ranks",), (axis_type,))
    by_rank = jax.shard_map(
        partial(statistics, axis_name="ranks"), mesh=mesh, in_specs=P("ranks"), out_specs=P()
    )
    sharded = jax.device_put(logits, NamedSharding(mesh, P("ranks")))
    with jax.set_mesh(mesh):
        for f in (statistics, by_rank):
            for got_leaf, want_leaf in zip(run(f, sharded), want, strict=True):
                np.testing.assert_allclose(got_leaf, want_leaf, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 9}, ValueError, "top_k=9 must be at most the number of experts, 8"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2.0}, TypeError, "top_k must be a Python int"),
        ({"score": "relu"}, ValueError, "score must be one of 'softmax'.*got 'relu'"),
        ({"num_groups": 3}, ValueError, "num_groups=3 must divide the 8 experts"),
        ({"top_groups": 2}, ValueError, "top_groups=2 must be at most num_groups=1"),
        ({"num_groups": 8, "top_groups": 1}, ValueError, "leaves 1 experts"),
        ({"choice_bias": np.zeros(4)}, ValueError, r"choice_bias has shape \(4,\).*\(8,\)"),
        ({"logits": np.zeros((2, 8), int)}, TypeError, "logits must be a float array"),
        ({"topk_ids": np.zeros((2, 2))}, TypeError, "topk_ids must be an integer array; got float"),
        ({"topk_ids": np.zeros((2, 3), int)}, ValueError, r"shape \(2, 3\).*top_k=2.*\(2, 2\)"),
        ({"logits": 1.0}, ValueError, "got a scalar"),
    ],
)
def test_route_names_the_bad_argument(options, error, message):
    with pytest.raises(error, match=message):
        mm.route(**{"logits": normal(2, 8), "top_k": 2, **options})


def test_statistics_name_the_bad_argument():
    with pytest.raises(TypeError, match="topk_ids must be an integer array; got float32"):
        mm.expert_counts(normal(2, 2), 8)
    with pytest.raises(ValueError, match=r"topk_ids has shape \(3, 2\)"):
        mm.load_balancing_loss(normal(2, 8), np.zeros((3, 2), int))


def test_the_routers_own_exp_is_as_good_as_float32():
    x = np.linspace(-87, 88, 20001, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(repeatable.exp)(x), np.exp(x.astype(float)), rtol=2**-22)
    edges = repeatable.exp(np.float32([0, -np.inf, -1e30, -104, 89, np.inf, np.nan]))
    np.testing.assert_array_equal(edges, [1, 0, 0, 0, np.inf, np.inf, np.nan])


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("tanh", np.tanh),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(x, 0)),
    ],
)
def test_and_so_are_the_functions_that_it_makes_of_that(name, exact):
    x = np.float32(np.sinh(np.linspace(-5, 5, 4001)))
    y, slope = jax.jit(lambda x: jax.jvp(getattr(repeatable, name), (x,), (1 + 0 * x,)))(x)
    x = x.astype(float)
    np.testing.assert_allclose(y, exact(x), rtol=2**-20)
    np.testing.assert_allclose(slope, (exact(x + 1e-5) - exact(x - 1e-5)) / 2e-5, atol=1e-6)
