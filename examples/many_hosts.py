"""Trains a small language model whose experts are spread over several hosts.

    python examples/many_hosts.py                         # Four processes here pose as four hosts.
    srun python examples/many_hosts.py --join --hosts 4   # A cluster, with a task for each GPU.

docs/guides/processes.md says how to start it without a scheduler.
"""

import argparse
import functools
import pydoc_data.topics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cluster
import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh

import jax_megamoe as mm

BATCH, CONTEXT, BYTES = 4096, 4, 256  # The model reads four bytes, and guesses the next.
EXPERTS, HIDDEN, INTERMEDIATE = 32, 64, 64
LEARNING_RATE, BALANCE = 1.0, 0.05

RANKS = ("host", "ep")
# A token crosses the network only to the host of its expert. There every rank sees it.
EXCHANGE = ("all_to_all", "all_gather")


class Model(NamedTuple):
    embedding: Any
    router: Any
    experts: Any
    head: Any


SPECS = Model(embedding=P(), router=P(), experts=P(RANKS), head=P())


def new_model() -> Model:
    """Every process draws the same numbers, and keeps its own part of them."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5

    gate, up = normal(2, EXPERTS, INTERMEDIATE, HIDDEN)
    experts = mm.Experts(gate, up, normal(EXPERTS, HIDDEN, INTERMEDIATE))
    embedding = 4 * normal(BYTES, HIDDEN // CONTEXT)
    # The router starts with favourites, as routers do, and the balancing loss wears them down.
    router = normal(EXPERTS, HIDDEN) * np.geomspace(2, 0.1, EXPERTS, dtype=np.float32)[:, None]
    return Model(embedding, router, experts, np.zeros((BYTES, HIDDEN), np.float32))


def batch_of(text: np.ndarray, step: int) -> np.ndarray:
    """`[BATCH, CONTEXT + 1]`: runs of bytes from all over the text."""
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(BATCH, 1))
    return text[starts + np.arange(CONTEXT + 1)]


def loss_on_one_rank(model: Model, batch: jax.Array) -> tuple[jax.Array, Any]:
    """It sees this rank's tokens and this rank's experts. What it returns is the whole job's."""
    x = model.embedding[batch[:, :-1]].reshape(-1, HIDDEN)
    scores = x @ model.router.T
    ids, weights = mm.route(scores, top_k=1, renormalize=False)
    x += mm.mega_moe(x, ids, weights, model.experts, axis_name=RANKS, exchange=EXCHANGE)

    log_odds = jax.nn.log_softmax(x @ model.head.T)
    loss = lax.pmean(-jnp.take_along_axis(log_odds, batch[:, -1:], axis=1).mean(), RANKS)
    imbalance = mm.load_balancing_loss(scores, ids, axis_name=RANKS)
    for_each_host = mm.expert_counts(ids, EXPERTS).reshape(lax.axis_size("host"), -1).sum(axis=1)
    return loss + BALANCE * imbalance, (loss, lax.pmax(for_each_host.max(), RANKS))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(loss_of: Callable[..., Any], model: Model, batch: jax.Array) -> tuple[Model, Any]:
    gradients, report = jax.grad(loss_of, has_aux=True)(model, batch)
    return jax.tree.map(lambda w, dw: w - LEARNING_RATE * dw, model, gradients), report


def spread(mesh: Mesh, specs: Any, tree: Any) -> Any:
    """Each process puts on its own devices what they hold. Nothing is sent."""

    def of_array(spec: P, array: np.ndarray) -> jax.Array:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(of_array, jax.tree.broadcast(specs, tree), tree)


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def train(hosts: int, steps: int) -> None:
    if jax.device_count() % hosts or EXPERTS % jax.device_count():
        raise ValueError(
            f"the {hosts} hosts must divide the {jax.device_count()} devices, and those the "
            f"{EXPERTS} experts"
        )
    # JAX numbers devices process by process, so each row is one host's.
    mesh = Mesh(np.reshape(jax.devices(), (hosts, -1)), RANKS)
    loss_of = jax.shard_map(loss_on_one_rank, mesh=mesh, in_specs=(SPECS, P(RANKS)), out_specs=P())
    text = np.frombuffer(pydoc_data.topics.topics["specialnames"].encode(), np.uint8)
    model = spread(mesh, SPECS, new_model())
    say(f"{jax.process_count()} processes, as the mesh {dict(mesh.shape)}")

    for step in range(steps):
        batch = spread(mesh, P(RANKS), batch_of(text, step))
        if step == 0:
            say(mm.explain(loss_of, model, batch))  # It shows how many tokens a round takes.
        model, (loss, queue) = train_step(loss_of, model, batch)
        say(f"step {step:3}: loss {loss:.5f}, up to {queue} tokens from one rank for one host")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--hosts", type=int, help="by default, one for each process")
    parser.add_argument("--join", action="store_true", help="be one process of a job")
    parser.add_argument("--processes", type=int, default=4, help="to start, without --join")
    parser.add_argument("--devices", type=int, default=2, help="CPU devices in each of those")
    args = parser.parse_args()
    if any(count is not None and count < 1 for count in (args.hosts, args.processes, args.devices)):
        parser.error("--hosts, --processes and --devices must be at least 1")
    if args.join:
        with cluster.joined():
            train(args.hosts or jax.process_count(), args.steps)
    else:
        cluster.run([*sys.argv, "--join"], args.processes, args.devices)


if __name__ == "__main__":
    main()
