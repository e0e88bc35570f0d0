"""Every exchange on four hosts of four ranks. A process has one number of devices for good."""

import jax

jax.config.update("jax_num_cpu_devices", 16)

from support.exchanges import (  # noqa: E402
    assert_close,
    assert_same_bits,
    routings,
    small_case,
    with_gradients,
)
from support.implementations import make_mesh  # noqa: E402
from support.moe_cases import float_experts  # noqa: E402
from support.sharded_moe import sharded_layer  # noqa: E402

import jax_megamoe as mm  # noqa: E402

GATHER, TO_ALL = "all_gather", "all_to_all"

mesh = make_mesh("cpu", (4, 4), ("host", "ep"), jax.sharding.AxisType.Auto)
case, shared = small_case(16 * 64, experts=32, top_k=3), float_experts(1, 64, 64)
alone = with_gradients(lambda *args: mm.mega_moe(*args[:4], shared=args[4]))
for exchange in (None, GATHER, (TO_ALL, GATHER), (TO_ALL, TO_ALL), (GATHER, TO_ALL)):
    layer = with_gradients(sharded_layer(mesh, ("host", "ep"), exchange=exchange))
    for name, ids in routings(case, hosts=4).items():
        args = *case.but(ids=ids).args, shared
        found = layer(*args)
        assert_close(found, alone(*args), why=f"{exchange}, {name}")
        assert_same_bits(layer(*args), found)
    print(mm.explain(layer, *args).count("all_to_all over"), "hops of", exchange)
