"""Arrays that qwix makes have qwix's values here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm

qarray = pytest.importorskip("qwix._src.core.qarray")
padded_ptq = pytest.importorskip("qwix.contrib.padded_ptq")


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def how(qtype, tile, ndim=2, **options):
    """Tiles along the last axis."""
    channels = tuple(range(ndim - 1))
    return qarray.HowToQuantize(
        qtype=qtype, channelwise_axes=channels, tiled_axes={ndim - 1: tile}, **options
    )


@pytest.mark.parametrize(
    "qtype",
    ["mxfp8", "mxfp8_16", "mxfp4", "nvfp4", "mxint8", "mxint4", "int3", "int6", jnp.float8_e5m2],
)
def test_a_named_qtype(qtype):
    tile = 16 if qtype in ("mxfp8_16", "nvfp4") else 32
    theirs = qarray.quantize(normal(8, 64), how(qtype, tile))
    assert_same_bits(mm.dequantize(theirs), qarray.dequantize(theirs))


def test_codes_that_index_a_table_are_refused():
    with pytest.raises(TypeError, match="got nf4"):
        mm.dequantize(qarray.quantize(normal(8, 64), how("nf4", 32)))


def test_zero_points_in_other_tiles_than_the_scales():
    theirs = qarray.quantize(normal(8, 96), how(jnp.int8, 32, calibration_method="minmax"))
    theirs = dataclasses.replace(theirs, zero_point=theirs.zero_point[:1, :2])
    assert_same_bits(mm.dequantize(theirs), qarray.dequantize(theirs))


@pytest.mark.parametrize("keeps_padding", [False, True])
@pytest.mark.parametrize("depth", [2880, 300, 100])  # 12 tiles of 256 also divide 2880
def test_a_padded_array(monkeypatch, depth, keeps_padding):
    monkeypatch.setattr(padded_ptq, "QARRAY_KEEP_PADDED_SHAPE", keeps_padding)
    theirs = padded_ptq.quantize(normal(8, depth), how(jnp.int8, 256))
    wanted = padded_ptq.dequantize(theirs)
    assert_same_bits(mm.dequantize(theirs), wanted)
    assert_same_bits(jax.vmap(mm.dequantize)(theirs), wanted)


def test_a_padded_axis_cannot_be_split():
    theirs = padded_ptq.quantize(normal(8, 2880), how(jnp.int8, 256))
    half = jax.tree.map(lambda leaf: leaf[:, : leaf.shape[1] // 2], theirs)
    with pytest.raises(ValueError, match=r"now has shape \(8, 1440\): a padded axis"):
        mm.dequantize(half)


@pytest.mark.parametrize(("qtype", "tile"), [(jnp.int8, 128), ("mxfp4", 32), ("nvfp4", 16)])
def test_the_ops_take_them(qtype, tile):
    x, ids, weights = normal(4, 192), jnp.arange(4)[:, None] % 2, jnp.ones((4, 1))
    theirs = padded_ptq.quantize(normal(2, 192, 192), how(qtype, tile, ndim=3))
    values = padded_ptq.dequantize(theirs)
    assert_tokens_close(
        mm.mega_moe(x, ids, weights, mm.Experts(theirs, theirs, theirs)),
        mm.mega_moe(x, ids, weights, mm.Experts(values, values, values)),
        (1e-5, 1e-5),
    )
    product = mm.matmul(x, theirs[1], transpose_w=True)
    assert_tokens_close(product, np.asarray(x) @ np.asarray(values[1]).T, (1e-5, 1e-5))
