"""What XLA makes of a training step, and of `ragged_dot`, at 4,096 tokens a rank."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, ShapeDtypeStruct
from support import h100

import jax_megamoe as mm

GIB, TOKENS = 1 << 30, 4096
QWEN3_30B = {"hidden": 2048, "intermediate": 768, "count": 128}
DEEPSEEK_V3 = {"hidden": 7168, "intermediate": 2048, "count": 256}


def experts(hidden, intermediate, count, dtype=jnp.bfloat16):
    gate = ShapeDtypeStruct((count, intermediate, hidden), dtype)
    return mm.Experts(gate, gate, ShapeDtypeStruct((count, hidden, intermediate), dtype))


def tokens(count, hidden):
    routing = (ShapeDtypeStruct((count, 8), dtype) for dtype in (jnp.int32, jnp.float32))
    return ShapeDtypeStruct((count, hidden), jnp.bfloat16), *routing


def step_of(layer, argnums):
    return jax.grad(lambda *args: jnp.sum(layer(*args).astype(jnp.float32) ** 2), argnums)


def test_qwen3_on_one_gpu():
    shapes = *tokens(TOKENS, 2048), experts(**QWEN3_30B)
    program = h100.compile_for_one(step_of(mm.mega_moe, (0, 2, 3)), *shapes)
    assert (
        program.kernel_calls == 1 + 2 + 3
    )  # The layer, then the rows' and the weights' gradients.
    assert not program.xlas_products and not program.host_waits
    # XLA writes nothing that has a row for each slot, so it neither gathers nor activates them.
    rows = 8 * TOKENS * QWEN3_30B["intermediate"]
    assert not program.arrays_written(at_least=rows)
    results = [array for step in program.kernels for array in step.instruction.results]
    assert not [array for array in results if array.dtype == "f32" and array.size >= rows]
    assert program.temporary_bytes < 1.5 * GIB


@pytest.mark.parametrize("with_workspace", [False, True], ids=["collectives", "peers"])
def test_deepseek_v3_on_eight(with_workspace):
    sizes = {"max_tokens": TOKENS, "hidden": 7168, "top_k": 8}
    workspace = mm.PeerWorkspace.for_moe(h100.mesh(8).abstract_mesh, "ranks", **sizes)

    def layer(x, ids, weights, routed, shared):
        options = {"axis_name": "ranks", "workspace": workspace if with_workspace else None}
        return mm.mega_moe(x, ids, weights, routed, shared=shared, **options)

    ranks = P("ranks")
    program = h100.compile_for_eight(
        step_of(layer, (0, 2, 3, 4)),
        *tokens(8 * TOKENS, 7168),
        experts(**DEEPSEEK_V3),
        experts(**DEEPSEEK_V3 | {"count": 1}),
        in_specs=(ranks, ranks, ranks, ranks, P()),
        out_specs=(ranks, ranks, ranks, P()),
    )
    assert not program.xlas_products and len(program.host_waits) == 1
    assert program.temporary_bytes < 6 * GIB


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_lora_copies_no_frozen_expert(format):
    frozen = jax.eval_shape(lambda e: e.quantize(format), experts(**QWEN3_30B))
    up = tuple(ShapeDtypeStruct(shape, jnp.float32) for shape in [(128, 4, 2048), (128, 768, 4)])
    down = tuple(jax.eval_shape(jnp.matrix_transpose, factor) for factor in up[::-1])

    def layer(x, ids, weights, frozen, lora):
        return mm.mega_moe(x, ids, weights, frozen, lora=lora)

    shapes = *tokens(TOKENS, 2048), frozen, mm.LoRA(up, up, down)
    program = h100.compile_for_one(step_of(layer, (0, 2, 4)), *shapes)
    assert not program.xlas_products and not program.host_waits
    assert not program.arrays_written(at_least=128 * 768 * 2048)


def test_no_layer_keeps_its_narrowed_masters_for_the_backward_pass():
    def temporary_bytes(depth):
        def model(x, ids, weights, layers):
            for masters in layers:
                x += mm.mega_moe(x, ids, weights, masters, compute_dtype=jnp.bfloat16)
            return x

        layers = [experts(**QWEN3_30B, dtype=jnp.float32)] * depth
        return h100.compile_for_one(step_of(model, 3), *tokens(128, 2048), layers).temporary_bytes

    # With one layer, XLA finds room for everything in the gradients that it has yet to write.
    assert temporary_bytes(3) < 1.1 * temporary_bytes(2)


def test_fp8_training_of_float32_masters():
    layer = functools.partial(mm.mega_moe, compute_dtype=jnp.float8_e4m3fn)
    shapes = *tokens(TOKENS, 2048), experts(**QWEN3_30B, dtype=jnp.float32)
    program = h100.compile_for_one(step_of(layer, (0, 2, 3)), *shapes)
    assert not program.xlas_products and not program.host_waits


@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_ragged_dot_is_three_calls_and_no_copy(transpose_rhs):
    def products(lhs, rhs, sizes):
        op = functools.partial(mm.ragged_dot, group_sizes=sizes, transpose_rhs=transpose_rhs)
        y, pull_back = jax.vjp(op, lhs, rhs)
        return y, pull_back(y)

    lhs, rhs = tokens(8 * TOKENS, 2048)[0], ShapeDtypeStruct((128, 2048, 2048), jnp.bfloat16)
    program = h100.compile_for_one(products, lhs, rhs, ShapeDtypeStruct((128,), jnp.int32))
    assert program.kernel_calls == 3 and not program.arrays_written(at_least=2048)
    assert program.temporary_bytes < 1 << 20


@pytest.mark.parametrize("major", [8, 10], ids=["A100", "B200"])
def test_xla_compiles_for_other_cards(major):
    layer = functools.partial(mm.mega_moe, implementation="xla")
    shapes = *tokens(512, 1024), experts(1024, 512, 8)
    program = h100.compile_for_one(step_of(layer, (0, 2, 3)), *shapes, major=major)
    assert program.xlas_products and not program.kernels and not program.host_waits
