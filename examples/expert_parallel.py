"""An expert layer spread over all devices, by both paths. With no GPUs, eight virtual ones do."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jax_megamoe as mm

TOKENS_PER_RANK, EXPERTS_PER_RANK, HIDDEN, INTERMEDIATE, TOP_K = 16, 4, 256, 128, 2


def make_layer(ranks: int) -> tuple[Any, ...]:
    rng, count = np.random.default_rng(0), ranks * EXPERTS_PER_RANK
    x = jnp.asarray(rng.normal(size=(ranks * TOKENS_PER_RANK, HIDDEN)), jnp.bfloat16)
    ids, weights = mm.route(x @ rng.normal(size=(HIDDEN, count)) / HIDDEN**0.5, TOP_K)
    gate, up, down = rng.normal(size=(3, count, INTERMEDIATE, HIDDEN)) / HIDDEN**0.5
    return x, ids, weights, mm.Experts(gate, up, down.mT).quantize()


def run_sharded(mesh: jax.sharding.Mesh, args: tuple[Any, ...], **options: Any) -> np.ndarray:
    """Tokens and experts are both sharded along their first axis."""
    layer = functools.partial(mm.mega_moe, axis_name="ep", **options)
    sharded = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep")))
    return np.asarray(sharded(*jax.device_put(args, jax.NamedSharding(mesh, P("ep")))), np.float32)


def report(path: str, y: np.ndarray, on_one_device: jax.Array) -> None:
    expected = np.asarray(on_one_device, np.float32)
    worst = (np.linalg.norm(y - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
    verdict = "the same bits as" if (y == expected).all() else f"within {worst:.2%} of"
    print(f"{path}: {verdict} one device")


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    ranks = jax.device_count()
    mesh, args = jax.make_mesh((ranks,), ("ep",)), make_layer(ranks)
    print(f"{ranks} ranks on {jax.devices()[0].device_kind}")
    report("XLA's collectives", run_sharded(mesh, args), mm.mega_moe(*args))

    # Only the Hopper kernel talks to its peers, so a CPU runs that kernel in the interpreter.
    implementation = "interpret" if jax.default_backend() == "cpu" else None
    workspace = mm.PeerWorkspace.for_moe(
        mesh, "ep", max_tokens=TOKENS_PER_RANK, hidden=HIDDEN, top_k=TOP_K
    )
    with workspace:
        y = run_sharded(mesh, args, workspace=workspace, implementation=implementation)
        workspace.check()
    report("Inside the kernel", y, mm.mega_moe(*args, implementation=implementation))


if __name__ == "__main__":
    main()
