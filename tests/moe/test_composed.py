"""What the composed path brings, forward and backward, against autodiff of a dense formula."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.dense import assert_matches, dense_moe, result_and_gradients
from support.implementations import ALL, CUDA, make_mesh
from support.memory import temporary_bytes
from support.moe_cases import stack
from support.moe_formats import FORMS
from support.tolerance import assert_same_bits

import jax_megamoe as mm

TOLERANCE = {"f32": 1e-5, "f32 in_out": 1e-5}


def everywhere(*quick):
    """Gives a test `implementation` and the `name` of a format. All but `quick` are long tests."""
    formats = {"reference": "f32", "xla": "f32 in_out", "cpu": "f32", "interpret": "bf16"}
    cases = [
        pytest.param(implementation, name, marks=[pytest.mark.long] * (implementation not in quick))
        for implementation, name in formats.items()
    ]
    cases.append(pytest.param("cpu", "bf16 in_out", marks=pytest.mark.long))
    cases.append(pytest.param("cuda", "bf16", marks=CUDA.marks))
    return pytest.mark.parametrize(("implementation", "name"), cases)


def arguments_in(name, tokens=20, hidden=128, intermediate=64):
    """With biases, two weighted shared experts, skipped slots and an unused expert."""
    form = FORMS[name]
    dtype = np.float32 if name in TOLERANCE else jnp.bfloat16
    case = form.case(tokens, hidden, intermediate, 4, 3, bias=True, dtype=dtype)
    case.ids[case.ids == 2], case.ids[0] = 0, [-1, 4, 1]
    shared_weights = np.random.default_rng(2).uniform(-1, 1, (tokens, 2)).astype(np.float32)
    return dict(zip(("x", "ids", "weights", "experts"), case.args, strict=True)) | {
        "shared": form.experts(2, hidden, 2 * intermediate, bias=True),
        "shared_weights": shared_weights,
    }


def adapters(experts, rank=3, names=("gate", "up", "down"), seed=3, size=1.0):
    rng = np.random.default_rng(seed)

    def pair(name):
        inputs, outputs = (experts.hidden, experts.intermediate)[:: -1 if name == "down" else 1]
        a = rng.standard_normal((experts.num_experts, rank, inputs), np.float32) / inputs**0.5
        return a, size * rng.standard_normal((experts.num_experts, outputs, rank), np.float32)

    return mm.LoRA(**{name: pair(name) for name in names}, scale=0.3)


def ours(x, ids, weights, experts, **options):
    return mm.mega_moe(x, ids, weights, experts, **options)


def check(name, arguments, layer=ours, activation=None, **options):
    static = {"activation": activation} if activation else {}
    actual = result_and_gradients(functools.partial(layer, **static, **options), arguments)
    expected = result_and_gradients(functools.partial(dense_moe, **static), arguments)
    assert_matches(actual, expected, TOLERANCE.get(name, 0.015))
    return actual


@everywhere("cpu", "interpret")
def test_weighted_shared_experts_stay_fused(implementation, name):
    arguments = arguments_in(name)
    check(name, arguments, implementation=implementation)
    if implementation in ("cpu", "interpret"):
        layer = jax.jit(functools.partial(ours, implementation=implementation))
        text = layer.lower(**arguments).as_text()
        assert f"moe_{implementation}" in text and "ragged" not in text


@everywhere("xla", "cpu", "interpret")
def test_lora(implementation, name):
    arguments = arguments_in(name)
    check(name, arguments | {"lora": adapters(arguments["experts"])}, implementation=implementation)


@pytest.mark.parametrize(
    ("implementation", "name"),
    [
        ("cpu", "int4"),
        ("cpu", "nvfp4"),
        ("cpu", "int4 zp 32"),
        ("interpret", "mxfp4"),
        ("interpret", "nvfp4"),
        ("interpret", "int4 zp 32"),
        pytest.param("cuda", "int4", marks=CUDA.marks),
    ],
)
def test_lora_on_frozen_quantised_experts(implementation, name):
    arguments = arguments_in(name) | {"shared": None, "shared_weights": None}
    arguments["lora"] = adapters(arguments["experts"], 8, ("up", "down"))
    check(name, arguments, implementation=implementation)


def test_a_small_update_of_fp8_experts_is_not_rounded_away():
    """Merged, a change of 0.3% would leave nearly every code as it was."""
    case = FORMS["fp8"].case(64, dtype=np.float32)

    def change(layer, names):
        with_size = [adapters(case.experts, 8, names, size=size) for size in (0.004, 0)]
        return np.subtract(*(layer(*case.args, lora=lora) for lora in with_size))

    every, wide = ("gate", "up", "down"), functools.partial(mm.mega_moe, compute_dtype=jnp.float32)
    assert_matches(change(wide, every), change(jax.jit(dense_moe), every), 1e-3)
    # With e4m3 rows, rounding the results adds noise, but takes nothing from the change.
    exact = change(wide, ["down"])
    slope = (change(mm.mega_moe, ["down"]) * exact).sum() / (exact**2).sum()
    assert slope == pytest.approx(1, abs=0.05)


@everywhere("cpu")
def test_experts_without_a_gate(implementation, name):
    arguments = arguments_in(name)
    for key in ("experts", "shared"):
        arguments[key] = dataclasses.replace(arguments[key], gate=None, gate_bias=None)
    check(name, arguments, activation=mm.ReLU2(), implementation=implementation)


def normed(gain, gate, up):
    inner = jax.nn.silu(gate) * up
    return gain * inner * lax.rsqrt((inner**2).mean(-1, keepdims=True) + 1e-3)


@everywhere("cpu")
def test_an_activation_with_a_learnt_argument(implementation, name):
    def with_gain(layer):
        return lambda gain, **rest: layer(**rest, activation=jax.tree_util.Partial(normed, gain))

    arguments = arguments_in(name) | {"gain": np.float32(0.7)}
    layer = functools.partial(ours, implementation=implementation)
    actual, expected = (result_and_gradients(with_gain(f), arguments) for f in (layer, dense_moe))
    assert_matches(actual, expected, TOLERANCE.get(name, 0.015))


@pytest.mark.parametrize("implementation", [None, *ALL])
def test_a_subclass_computes_what_it_says(implementation):
    class ClampsAfterwards(mm.SwiGLU):
        def __call__(self, gate, up):
            return jnp.minimum(jax.nn.silu(gate), self.limit) * jnp.minimum(up, self.limit)

    eye = np.eye(64, dtype=jnp.bfloat16)[None]
    experts = mm.Experts(eye * eye.dtype.type(30), eye * eye.dtype.type(12), eye)
    routing = np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
    options = {"activation": ClampsAfterwards(1), "implementation": implementation}
    assert (mm.mega_moe(np.ones((1, 64), eye.dtype), *routing, experts, **options) == 1).all()


def test_padding_rows_give_nothing_to_a_learnt_argument():
    def unit_rows(gain, gate, up):  # It has no finite slope at zero.
        return gain * gate * up / jnp.linalg.norm(gain * up, axis=-1, keepdims=True) ** 0.5

    case = FORMS["f32"].case(8, 64, 64, 4)
    gradient = jax.jit(
        jax.grad(
            lambda gain, ids: mm.mega_moe(
                case.x, ids, *case.args[2:], activation=jax.tree_util.Partial(unit_rows, gain)
            ).sum()
        )
    )
    assert np.isfinite(gradient(1.0, np.where(case.ids == 1, -1, case.ids)))
    assert gradient(1.0, np.full_like(case.ids, -1)) == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_an_activation_object_is_read_at_every_call(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Scaled:
        gain: np.ndarray

        def __call__(self, gate, up):
            return self.gain * gate * up

    case, activation = FORMS["f32"].case(2, 64, 64, 2), Scaled(np.ones(64, np.float32))
    before = case.run(None, activation=activation)
    object.__setattr__(activation, "gain", 2 * activation.gain)
    assert_same_bits(case.run(None, activation=activation), 2 * before)


def test_the_callers_own_grouped_products_may_leave_nan_where_they_like():
    calls = []

    def careless(lhs, rhs, sizes, dimensions, **options):
        calls.append(dimensions)
        result = lax.ragged_dot_general(lhs, rhs, sizes, dimensions, **options)
        if result.ndim == 3:
            return jnp.where(sizes[:, None, None] > 0, result, jnp.nan)
        return jnp.where(jnp.arange(len(lhs))[:, None] < sizes.sum(), result, jnp.nan)

    check("f32", arguments_in("f32"), ragged_dot=careless)
    assert len(set(map(str, calls))) == 3


@everywhere("cpu", "interpret")
def test_nan_in_what_is_skipped_changes_no_bit(implementation, name):
    clean = arguments_in(name) | {"shared": None, "shared_weights": None}
    clean["ids"][0], clean["lora"] = -1, adapters(clean["experts"])
    spoiled = jax.tree.map(np.array, clean)
    spoiled["x"][0] = spoiled["weights"][0] = np.nan
    # Without a grouped kernel, XLA multiplies every matrix, if only by zeros.
    for leaf in jax.tree.leaves((spoiled["experts"], spoiled["lora"])) * (implementation != "xla"):
        leaf[2] = np.nan
    layer = functools.partial(ours, implementation=implementation)
    jax.tree.map(assert_same_bits, *(result_and_gradients(layer, a) for a in (spoiled, clean)))


def test_adapters_stack_as_experts_do():
    arguments = arguments_in("f32")
    loras = [adapters(arguments["experts"], seed=seed) for seed in range(2)]
    experts = [FORMS["f32"].experts(4, 128, 64, bias=True, seed=seed) for seed in range(2)]
    arguments |= {"experts": stack(experts), "lora": stack(loras)}

    def sliced(experts, lora, **rest):
        experts, lora = jax.tree.map(lambda leaf: leaf[1], (experts, lora))
        return dense_moe(experts=experts, lora=lora, **rest)

    actual = result_and_gradients(functools.partial(ours, layer=1), arguments)
    assert_matches(actual, result_and_gradients(sliced, arguments), 1e-5)


def split(experts, tensor):
    inward = P(experts, tensor)
    return mm.Experts(inward, inward, P(experts, None, tensor), inward, inward, P(experts))


def sharded(mesh, tokens, ep, tp, check_vma=True, **options):
    inward, outward = (P(ep), P(ep, tp)), (P(ep, None, tp), P(ep))
    specs = dict.fromkeys(("x", "ids", "weights", "shared_weights"), P(tokens)) | {
        "experts": split(ep, tp),
        "shared": split(None, tp),
        "lora": mm.LoRA(inward, inward, outward, scale=0.3),
    }

    def layer(**arguments):
        return jax.shard_map(
            lambda arguments: ours(**arguments, axis_name=ep, tensor_axis=tp, **options),
            mesh=mesh,
            in_specs=({name: specs[name] for name in arguments},),
            out_specs=P(tokens),
            check_vma=check_vma,
        )(arguments)

    return layer


@pytest.mark.parametrize(
    ("tokens", "ep", "tp", "check_vma"),
    [
        pytest.param(None, None, "tp", True, marks=pytest.mark.long),
        (("dp", "ep"), "ep", "tp", True),
        pytest.param(("dp", "ep"), "ep", "tp", False, marks=pytest.mark.long),
        (None, "ep", ("dp", "tp"), True),
    ],
    ids=str,
)
def test_tensor_parallelism_counts_everything_once(tokens, ep, tp, check_vma):
    mesh = make_mesh("cpu", (2, 2, 2), ("dp", "ep", "tp"), AxisType.Auto)
    arguments = arguments_in("f32")
    arguments["lora"] = adapters(arguments["experts"])
    check("f32", arguments, sharded(mesh, tokens, ep, tp, check_vma))


def test_the_callers_own_grouped_products_may_be_as_strict_as_pallas_kernels():
    def strict(lhs, rhs, sizes, dimensions, manual_axis_type=None, **options):
        assert min(*lhs.shape, *rhs.shape[-2:]) >= 128
        assert len(lhs) in (128, 256, 512) or len(lhs) % 1024 == 0
        assert manual_axis_type.varying == {"ep"}
        return lax.ragged_dot_general(lhs, rhs, sizes, dimensions, **options)

    arguments = arguments_in("f32", tokens=600)
    arguments["lora"] = adapters(arguments["experts"])
    mesh = make_mesh("cpu", (2,), ("ep",), AxisType.Auto)
    check("f32", arguments, sharded(mesh, "ep", "ep", None, ragged_dot=strict))


def test_tensor_parallelism_on_the_fused_path():
    mesh = make_mesh("cpu", (2, 2), ("ep", "tp"), AxisType.Auto)
    layer = sharded(mesh, "ep", "ep", "tp", implementation="interpret")
    check("bf16", arguments_in("bf16", intermediate=128), layer)


@pytest.mark.parametrize(
    ("tokens", "shared", "message"),
    [(P("tp"), split(None, "tp"), "must be the same along"), (P(), P(), "shared.gate is whole")],
    ids=["tokens split", "shared whole"],
)
def test_sharding_that_tensor_axis_would_miscount_is_refused(tokens, shared, message):
    def layer(x, ids, weights, experts, shared):
        return mm.mega_moe(x, ids, weights, experts, shared=shared, tensor_axis="tp")

    mesh, specs = make_mesh("cpu", (2,), ("tp",), AxisType.Auto), (tokens,) * 3
    mapped = jax.shard_map(
        layer, mesh=mesh, in_specs=(*specs, split(None, "tp"), shared), out_specs=P()
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, *list(arguments_in("f32").values())[:5])


def test_a_split_that_cuts_a_scale_block_is_refused():
    mesh = make_mesh("cpu", (2,), ("tp",), AxisType.Auto)
    arguments = arguments_in("fp8", intermediate=448) | {"shared": None, "shared_weights": None}
    with pytest.raises(ValueError, match=r"experts.gate: this shard.*cuts a scale block"):
        sharded(mesh, None, None, "tp")(**{k: v for k, v in arguments.items() if v is not None})


def test_the_worst_routing_drops_nothing_and_changes_no_tokens_bits():
    mesh = make_mesh("cpu", (4,), ("ep",), AxisType.Auto)
    arguments = arguments_in("f32", tokens=96)
    arguments["lora"] = adapters(arguments["experts"])
    layer = sharded(mesh, "ep", "ep", None)
    arguments["ids"][-3:] = 3
    even = jax.jit(layer)(**arguments)
    arguments["ids"][:] = 3
    y, _ = check("f32", arguments, layer)
    assert_same_bits(y[-3:], even[-3:])


def abstract_bf16_layer(tokens, experts, hidden=256, intermediate=256):
    matrix = jax.ShapeDtypeStruct((experts, intermediate, hidden), jnp.bfloat16)
    slots = [jax.ShapeDtypeStruct((*tokens, 8), dtype) for dtype in (jnp.int32, jnp.float32)]
    x = jax.ShapeDtypeStruct((*tokens, hidden), jnp.bfloat16)
    return x, *slots, mm.Experts(matrix, matrix, matrix)


def gradient_of(layer):
    return jax.grad(lambda *args: (layer(*args).astype(jnp.float32) ** 2).sum(), (0, 2, 3))


def test_a_ranks_memory_follows_its_own_rows():
    def needed(ranks):
        mesh = make_mesh("cpu", (ranks,), ("ep",), AxisType.Auto)
        layer = functools.partial(mm.mega_moe, axis_name="ep")
        mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
        return temporary_bytes(
            gradient_of(mapped), *abstract_bf16_layer((1024 * ranks,), 8 * ranks)
        )

    assert needed(8) <= 2 * needed(1)


@pytest.mark.parametrize(("implementation", "copies"), [("cpu", 0), ("reference", 1)])
def test_weight_gradients_need_no_float32_copy_of_the_experts(implementation, copies):
    """The reference fills them in as 16-bit integers, which XLA:CPU may copy to relabel."""
    layer = functools.partial(mm.mega_moe, implementation=implementation)
    in_bfloat16 = 3 * 256 * 256 * 256 * 2
    needed = temporary_bytes(gradient_of(layer), *abstract_bf16_layer((8,), 256))
    assert needed < (copies + 0.05) * in_bfloat16


def test_grad_through_vmap_costs_what_a_leading_axis_does():
    mapped, arguments = jax.vmap(mm.mega_moe, (0, 0, 0, None)), abstract_bf16_layer((8, 16), 64)
    plain = temporary_bytes(gradient_of(mm.mega_moe), *arguments)
    assert temporary_bytes(gradient_of(mapped), *arguments) <= 1.05 * plain


def test_both_passes_work_where_a_vmap_axis_stands_for_the_ranks():
    def layer(x, ids, weights, experts, shared, shared_weights):
        def one_rank(x, ids, weights, experts, shared_weights):
            others = {"shared": shared, "shared_weights": shared_weights}
            return ours(x, ids, weights, experts, axis_name="ranks", **others)

        own = x, ids, weights, experts, shared_weights
        own = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), own)
        return jax.vmap(one_rank, axis_name="ranks")(*own).reshape(x.shape)

    check("f32", arguments_in("f32"), layer)


def test_many_cotangents_share_each_product_with_adapters_too():
    arguments = arguments_in("f32", tokens=4)
    arguments["lora"], x = adapters(arguments["experts"]), arguments.pop("x")

    def jacobian(layer):
        return jax.jit(jax.jacrev(lambda x: layer(x, **arguments).sum(1)))

    assert "stablehlo.while" not in jacobian(ours).lower(x).as_text()
    assert_matches(jacobian(ours)(x), jacobian(dense_moe)(x), 1e-5)


def test_an_activation_sees_no_row_but_one():
    def by_its_largest(axis, gate, up):
        return gate * up / jnp.abs(up).max(axis, keepdims=True)

    w = np.random.default_rng(0).standard_normal((3, 2, 64, 64), np.float32)
    arguments = w[0, 0, :4], np.int32([[0], [1], [-1], [0]]), np.ones((4, 1), np.float32)
    whole, by_row = (functools.partial(by_its_largest, axis) for axis in (None, -1))
    y = mm.mega_moe(*arguments, mm.Experts(*w), activation=whole)
    assert_matches(y, dense_moe(*arguments, mm.Experts(*w), activation=by_row), 1e-5)
