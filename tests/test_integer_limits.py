"""No integer wraps, and one past a limit gets an error that names the limit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.runtime.tuning import tuned

W = np.ones((1, 64, 64), np.float32)
EXPERTS = mm.Experts(W, W, W)


@pytest.mark.parametrize(
    ("layer", "x64", "wanted"),
    [
        (np.int64(2**32), True, 2),
        (np.int64(-(2**32) + 1), True, 0),
        (np.int64(-2), True, 1),
        (np.uint64(2**64 - 2), True, 2),
        (np.uint32(2**32 - 2), False, 2),
        (np.int8(-2), False, 1),
    ],
)
def test_a_traced_layer_is_clamped_before_it_is_narrowed(layer, x64, wanted):
    zeros, numbers = np.zeros((3, *W.shape), np.float32), np.arange(3, dtype=np.float32)
    stack = mm.Experts(zeros, zeros, zeros, down_bias=numbers[:, None, None] + zeros[:, :, 0])
    arguments = W[0, :1], np.zeros((1, 1), np.int32), W[0, :1, :1], stack
    with jax.enable_x64(x64):
        assert_same_bits(jax.jit(mm.mega_moe)(*arguments, layer=layer), wanted * W[0, :1])
    assert_same_bits(mm.mega_moe(*arguments, layer=np.asarray(layer)), wanted * W[0, :1])


def routed(*tokens):
    slots = (*tokens, 32)
    return Shape((*tokens, 64), "float32"), Shape(slots, "int32"), Shape(slots, "float32")


def layer(*tokens, **options):
    return mm.mega_moe(*tokens, EXPERTS, **options)


def on_two_ranks(function):
    mesh = jax.sharding.AbstractMesh((2,), ("ep",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))


def grouped(lhs):
    return mm.ragged_dot(lhs, W, np.ones(1, np.int32))


@pytest.mark.parametrize(
    ("function", "arguments", "counted"),
    [
        (layer, routed(2**26), "slots"),
        (functools.partial(layer, implementation="cpu"), routed(2**26), "slots"),
        (jax.vmap(layer), routed(2, 2**25), "slots"),
        (on_two_ranks(functools.partial(layer, axis_name="ep")), routed(2**26), "slots"),
        (functools.partial(mm.expert_counts, num_experts=2), routed(2**26)[1:2], "slots"),
        (grouped, routed(2**31)[:1], "rows"),
        (jax.vmap(grouped), routed(2, 2**30)[:1], "rows"),
    ],
)
def test_more_than_int32_can_count(function, arguments, counted):
    with pytest.raises(ValueError, match=rf"at most 2\^31 - 1 {counted}.*got 2147483648"):
        jax.eval_shape(function, *arguments)


def test_as_many_as_int32_can_count():
    assert jax.jit(layer).lower(*routed(2**26 - 1)).out_info.shape == (2**26 - 1, 64)
    assert jax.jit(grouped).lower(routed(2**31 - 1)[0]).out_info.shape == (2**31 - 1, 64)


def test_a_count_or_a_scale_beyond_int32():
    with pytest.raises(ValueError, match=r"num_experts must be below 2\^31"):
        mm.expert_counts(np.zeros(2, int), 2**31)
    assert mm.route(W[0, 0], 2, scale=2**70)[1].tolist() == [2.0**69] * 2


@pytest.mark.parametrize(
    "setting",
    [{"band": 2**70}, {"band": -1}, {"lead": 1.5}, {"scratch_budget": 2**63}, {"routing": "best"}],
    ids=str,
)
def test_a_setting_out_of_its_range(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"), tuned(**setting):
        pass


def test_int4_codes_in_bytes_do_not_wrap():
    def values(codes):
        return mm.dequantize(mm.QArray(codes, np.ones(1, np.float32), qtype=jnp.int4))

    assert values(np.int8([-8, 7])).tolist() == [-8, 7]
    for codes in (np.int8([0, 15]), jnp.int8([0, 15])):
        with pytest.raises(ValueError, match=r"int4 takes codes from -8 to 7.*got 0 to 15"):
            values(codes)
    assert jax.jit(values)(np.int8([-9, 8])).tolist() == [-8, 7]
