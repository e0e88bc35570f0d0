"""Expert parallelism over XLA's collectives."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support import tolerance
from support.implementations import ALL, make_mesh
from support.moe_cases import float_experts, fp8_experts, random_case, to_numpy
from support.sharded_moe import run_sharded, sharded_layer

import jax_megamoe as mm


@functools.cache
def shared_case():
    case = random_case(24, 192, 256, 24, 3, bias=True).but(shared=fp8_experts(1, 192, 64))
    case.ids[:3, 0] = [-1, 24, -(2**31)]
    return case


@pytest.mark.parametrize("implementation", ALL)
@pytest.mark.parametrize("tokens", [P("ep"), P()], ids=["sharded", "replicated"])
def test_eight_ranks_match_the_oracle(implementation, tokens):
    mesh, case = make_mesh(implementation, (8,), ("ep",)), shared_case()
    y = run_sharded(case, mesh, tokens=tokens, implementation=implementation, num_experts=24)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, tokens), 2)
    case.check(y, implementation, partial_sums=8)


@pytest.mark.parametrize("implementation", ["cpu", ALL[-1]])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_other_numbers_of_ranks(implementation, ranks):
    mesh = make_mesh(implementation, (ranks,), ("ep",))
    y = run_sharded(shared_case(), mesh, implementation=implementation)
    shared_case().check(y, implementation, partial_sums=ranks)


@pytest.mark.parametrize(
    ("axis_name", "tokens", "axis_type", "check_vma"),
    [
        ("ep", P(("dp", "ep")), AxisType.Explicit, True),
        ("ep", P("dp"), AxisType.Auto, True),
        ("dp", P(("dp", "ep")), AxisType.Auto, False),
        ("ep", P(), AxisType.Explicit, False),
        (("dp", "ep"), P(("dp", "ep")), AxisType.Explicit, True),
        (("ep", "dp"), P(("dp", "ep")), AxisType.Auto, True),
        (("dp", "ep"), P("ep"), AxisType.Explicit, True),
        (("dp", "ep"), P(), AxisType.Explicit, True),
    ],
    ids=str,
)
def test_meshes_with_further_axes(axis_name, tokens, axis_type, check_vma):
    mesh, case = make_mesh("cpu", (2, 4), ("dp", "ep"), axis_type), shared_case()
    y = run_sharded(case, mesh, axis_name, tokens=tokens, check_vma=check_vma)
    case.check(y, "cpu", partial_sums=8)


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_shard_map_over_part_of_the_mesh(implementation, axis_type):
    mesh = make_mesh("cpu", (2, 4), ("dp", "ep"), axis_type)
    case = random_case(dtype=np.float32)
    layer = functools.partial(mm.mega_moe, axis_name="ep", implementation=implementation)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    y = jax.jit(mapped)(*jax.device_put(case.args, jax.NamedSharding(mesh, P("ep"))))
    case.check(y, implementation, partial_sums=4)


def test_shard_map_without_jit():
    mesh, case = make_mesh("cpu", (2,), ("ep",)), random_case()
    layer = functools.partial(mm.mega_moe, axis_name="ep")
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    y = mapped(*jax.device_put(case.args, jax.NamedSharding(mesh, P("ep"))))
    case.check(y, "cpu", partial_sums=2)


def test_fewer_replicated_tokens_than_ranks():
    case = random_case(3).but(shared=fp8_experts(1, 256, 64))
    case.check(
        run_sharded(case, make_mesh("cpu", (8,), ("ep",)), tokens=P()), "cpu", partial_sums=8
    )


@pytest.mark.parametrize("tokens", [P("ep"), P()], ids=["sharded", "replicated"])
def test_no_tokens(tokens):
    y = run_sharded(random_case(0), make_mesh("cpu", (2,), ("ep",)), tokens=tokens)
    assert y.shape == (0, 256)


def test_quantised_tokens_and_float_shared_experts():
    case = random_case()
    x = to_numpy(mm.quantize(case.x, jnp.float8_e4m3fn, (1, 128)))
    case = case.but(x=x, shared=float_experts(1, 256, 100))
    case.check(run_sharded(case, make_mesh("cpu", (4,), ("ep",))), "cpu", partial_sums=4)


def test_float_experts_get_unquantised_tokens():
    case = random_case(dtype=np.float32).but(experts=float_experts(8, 256, 256))
    y = run_sharded(case, make_mesh("cpu", (4,), ("ep",)))
    tolerance.assert_tokens_close(y, case.expected(), (1e-6, 1e-5))


def test_a_vmap_axis_can_stand_for_the_ranks():
    case = random_case()
    split = jax.tree.map(lambda leaf: leaf.reshape(4, -1, *leaf.shape[1:]), case.args)
    y = jax.jit(jax.vmap(functools.partial(mm.mega_moe, axis_name="ep"), axis_name="ep"))(*split)
    case.check(y.reshape(case.x.shape), "cpu", partial_sums=4)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_tokens_cross_the_wire_as_bytes(platform):
    case, mesh = random_case(), make_mesh("cpu", (4,), ("ep",))

    def collectives(tokens):
        traced = sharded_layer(mesh, tokens=tokens).trace(*case.args, None)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        gathered = re.findall(r"stablehlo.all_gather.*-> tensor<(\w+)>", text)
        return sorted(gathered), text.count("reduce_scatter"), text.count("all_reduce")

    assert collectives(P("ep")) == (["24x256xui8", "24x2xf32", "24x2xf32", "24x2xi32"], 1, 0)
    assert collectives(P()) == ([], 0, 1)


@pytest.mark.parametrize(
    ("axis_name", "message"), [(None, "pass axis_name"), ("dp", "2 ranks with 2 experts each")]
)
def test_num_experts_catches_a_forgotten_or_wrong_axis(axis_name, message):
    mesh = make_mesh("cpu", (2, 4), ("dp", "ep"), AxisType.Auto)
    layer = functools.partial(mm.mega_moe, axis_name=axis_name, num_experts=8)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, *random_case().args)
