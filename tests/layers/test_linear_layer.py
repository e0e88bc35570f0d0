import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import oracle
from support.bounded import Arithmetic, Bounded
from support.implementations import SM90, make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.nnx import RowParallelLinear

IN, OUT = 256, 192
FLOAT32 = (1e-5, 1e-5)
AXIS_TYPES = [AxisType.Explicit, AxisType.Auto]
BLOCKS = {True: (128, 128), "mxfp4": (1, 32), "int4": (1, 32), "int8": (1, None)}
BIAS_INIT = nnx.initializers.normal(1.0)


def make(kind=RowParallelLinear, **options):
    return kind(IN, OUT, bias_init=BIAS_INIT, rngs=nnx.Rngs(0), **options)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rounded(matrix, rounding):
    return rounding(Bounded.exactly(np.asarray(matrix, float)), Arithmetic()).value


def roundings_of(layer):
    default = "float8_e4m3fn" if layer.config.quantize is True else "float32"
    return oracle.ROUNDINGS[np.dtype(layer.config.compute_dtype or default).name]


def kernel_of(layer):
    if not (format := layer.config.quantize):
        return rounded(layer.kernel[...], roundings_of(layer).masters)
    stem = "kernel" if format is True else f"kernel_{format}"
    codes, scale = (getattr(layer, f"{stem}_{part}")[...] for part in ("qvalue", "scale"))
    return oracle.values(mm.QArray(codes, scale, block=BLOCKS[format])).T


def rows_of(layer, x):
    return rounded(x.reshape(-1, IN), roundings_of(layer).rows).reshape(x.shape)


def expected(layer, x):
    return rows_of(layer, x) @ kernel_of(layer) + np.asarray(layer.bias[...])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_bias": False, "param_dtype": jnp.bfloat16},
        {"dtype": jnp.float16, "preferred_element_type": jnp.float32, "precision": "highest"},
    ],
)
def test_on_one_device_it_is_nnx_linear(options):
    ours, theirs = make(**options), make(nnx.Linear, **options)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(ours), nnx.state(theirs))
    x = normal(3, 2, IN).astype(jnp.bfloat16)
    assert ours(x).dtype == theirs(x).dtype
    assert_tokens_close(ours(x), theirs(x), (2**-9, 2**-8) if ours(x).itemsize == 2 else FLOAT32)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    ("length", "options", "result"),
    [
        (3, {}, P("data")),
        (4, {"scatter_axis": 1}, P("data", "tp")),
        (4, {"scatter_axis": -3, "quantize": True}, P(("data", "tp"))),
        (3, {"scatter_axis": 1}, P("data")),
        (3, {"quantize": "int8"}, P("data")),
        (4, {"scatter_axis": 1, "quantize": "int4", "compute_dtype": "int8"}, P("data", "tp")),
        (3, {"compute_dtype": jnp.float8_e4m3fn}, P("data")),
    ],
    ids=["all-reduce", "sequence parallel", "fp8", "uneven", "int8", "int4", "master weights"],
)
def test_result_and_gradients_on_a_mesh(axis_type, length, options, result):
    mesh = make_mesh("cpu", (2, 2), ("data", "tp"), axis_type)
    layer = make(mesh=mesh, axis_name="tp", **options)
    x, residual = normal(4, length, IN), normal(4, length, OUT)

    def loss(layer, x, residual):
        y = layer(x, residual=residual)
        return jnp.sum(y**2) / 2, y

    with jax.set_mesh(mesh):
        gradient = nnx.jit(nnx.grad(loss, argnums=(0, 1, 2), has_aux=True))
        sharded = jax.device_put(x, P("data", None, "tp"))
        (by_layer, by_x, by_residual), y = gradient(layer, sharded, residual)

    wanted = expected(layer, x) + residual
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, result), 3)
    assert_tokens_close(y, wanted, FLOAT32)
    assert_tokens_close(by_residual, wanted, FLOAT32)
    assert_tokens_close(by_layer["bias"][...], wanted.sum(axis=(0, 1)), FLOAT32)
    assert_tokens_close(by_x, wanted @ kernel_of(layer).T, FLOAT32)
    if layer.config.quantize:
        assert list(by_layer) == ["bias"]
    else:
        by_kernel = np.einsum("bsk,bsn->kn", rows_of(layer, x), wanted)
        assert_tokens_close(by_layer["kernel"][...], by_kernel, FLOAT32)


@pytest.mark.parametrize(
    ("format", "rows"),
    [
        (False, jnp.bfloat16),
        (True, jnp.bfloat16),
        ("mxfp4", None),
        ("mxfp4", jnp.float8_e4m3fn),
        ("int8", jnp.int8),
    ],
)
def test_compute_dtype_rounds_the_input_and_not_the_result(format, rows):
    layer, x = make(quantize=format, compute_dtype=rows), normal(8, IN)
    assert_tokens_close(layer(x), expected(layer, x), FLOAT32)


@pytest.mark.parametrize("implementation", SM90)
def test_with_a_workspace(implementation):
    mesh = make_mesh(implementation, (2,), ("tp",))
    workspace = mm.PeerWorkspace.for_matmul(mesh, "tp", max_rows=8, columns=OUT)
    options = {"workspace": workspace, "implementation": implementation, "dtype": jnp.bfloat16}
    layer, x = make(mesh=mesh, **options), normal(7, IN)
    assert_tokens_close(layer(x), expected(layer, x), (2**-7, 2**-7))
    workspace.check()
    with pytest.raises(ValueError, match="max_rows"):
        layer(normal(9, IN))
    workspace.close()


def test_linen_is_nn_dense_in_the_callers_shard_map():
    mesh, x, key = make_mesh("cpu", (4,), ("tp",), AxisType.Auto), normal(8, IN), jax.random.key(0)
    layer = linen.RowParallelLinear(IN, OUT, bias_init=BIAS_INIT, axis_name="tp", scatter_axis=0)
    variables = layer.init(key, x)
    wanted, dense = nn.Dense(OUT, bias_init=BIAS_INIT).init_with_output(key, x)
    jax.tree.map(np.testing.assert_array_equal, nn.unbox(variables), dense)
    in_specs = (nn.get_partition_spec(variables), P(None, "tp"))
    run = jax.shard_map(layer.apply, mesh=mesh, in_specs=in_specs, out_specs=P("tp"))
    assert_tokens_close(jax.jit(run)(variables, x), wanted, FLOAT32)


def test_quantize_stores_the_kernel_transposed():
    layer, x = make(), normal(8, IN)
    floats = kernel_of(layer)
    layer.quantize()
    assert layer.kernel_qvalue.shape == (OUT, IN)
    np.testing.assert_allclose(kernel_of(layer), floats, rtol=2**-4, atol=1e-6)
    assert_tokens_close(layer(x, residual=x[:, :OUT]), expected(layer, x) + x[:, :OUT], FLOAT32)


@pytest.mark.parametrize("format", ["mxfp4", "int4", "int8"])
def test_quantize_on_a_mesh_gives_the_state_of_one_device(format):
    mesh = make_mesh("cpu", (4,), ("tp",))
    layer, alone = make(mesh=mesh), make(quantize=format)
    layer.quantize(format)
    jax.tree.map(assert_same_bits, *(nnx.to_pure_dict(nnx.state(one)) for one in (layer, alone)))
    wanted = nnx.eval_shape(lambda: make(mesh=mesh, quantize=format))
    assert jax.tree.structure(nnx.state(layer)) == jax.tree.structure(nnx.state(wanted))


def test_in_the_callers_shard_map_every_rank_has_a_rows_int8_scale():
    mesh, x, key = make_mesh("cpu", (4,), ("tp",), AxisType.Auto), normal(8, IN), jax.random.key(0)
    layer = linen.RowParallelLinear(IN, OUT, quantize="int8", axis_name="tp")
    variables = layer.init(key, x)
    specs = {"in_specs": (P(), P(None, "tp")), "out_specs": (P(), nn.get_partition_spec(variables))}
    y, drawn = jax.jit(jax.shard_map(layer.init_with_output, mesh=mesh, **specs))(key, x)
    assert drawn["constants"]["kernel_int8_scale"].value.shape == (OUT, 1)
    whole = linen.RowParallelLinear(IN, OUT, quantize="int8")
    assert_tokens_close(y, whole.apply(nn.unbox(drawn), x), FLOAT32)


def test_metadata_reaches_the_parameters():
    mesh = make_mesh("cpu", (2, 2), ("data", "tp"))
    metadata = {"kernel_metadata": {"out_sharding": ("tp", "data")}, "bias_metadata": {"tag": "b"}}
    layer, x = make(mesh=mesh, axis_name="tp", **metadata), normal(3, IN)
    assert (layer.kernel.sharding.spec, layer.bias.tag) == (P("tp", "data"), "b")
    assert_tokens_close(layer(x), expected(layer, x), FLOAT32)


def test_bad_input_is_named():
    mesh, x = make_mesh("cpu", (4,), ("tp",)), normal(4, IN)
    with pytest.raises(ValueError, match=r"in_features=256 must be a multiple of 512.*blocks"):
        make(mesh=mesh, quantize=True)
    with pytest.raises(ValueError, match=r"in_features=64 must be a multiple of 128.*blocks of 32"):
        RowParallelLinear(64, OUT, mesh=mesh, quantize="int4", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"compute_dtype must be .* quantize=False; got int8"):
        make(compute_dtype=jnp.int8)
    with pytest.raises(ValueError, match="in_features=256 must be a multiple of 3"):
        make(mesh=make_mesh("cpu", (3,), ("tp",)))
    with pytest.raises(ValueError, match="last axis must be in_features=256"):
        make(mesh=mesh)(x[:, :64])
    with pytest.raises(ValueError, match="scatter_axis=-1 must be an axis"):
        make(mesh=mesh, scatter_axis=-1)(x)
    for layer in (make(), make(mesh=mesh)):
        with pytest.raises(ValueError, match=r"residual has shape \(4, 256\).*\(4, 192\)"):
            layer(x, residual=x)
