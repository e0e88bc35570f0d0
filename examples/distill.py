"""Trains one Granite MoE layer in FP8, its experts sharded over eight devices.

The student routes each token to half as many experts as the pretrained layer does, and learns to
give the same results on real hidden states. A CPU is split into eight devices.

python examples/distill.py --layer 12 --steps 20
"""

import argparse
import sys

import granite
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jax_megamoe as mm
from jax_megamoe.checkpoints import Checkpoint
from jax_megamoe.nnx import MoE

BALANCE_WEIGHT = 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=granite.NAME, help="a Granite-MoE Hub name or folder")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=256, help="tokens in a step")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--devices", type=int, default=8)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.devices) < 1:
        parser.error("--steps, --batch and --devices must be at least 1")
    if arguments.batch % arguments.devices:
        parser.error("--batch must be a multiple of --devices")
    return arguments


def examples(checkpoint: Checkpoint, layer: int, batch: int) -> np.ndarray:
    """What the layer sees of a text, shuffled into `[batches, batch, hidden]`."""
    texts = granite.sample_text(checkpoint, 8 * batch).reshape(8, batch)
    model = granite.load(checkpoint, num_layers=layer + 1)
    x = np.concatenate([np.asarray(granite.moe_inputs(model, text))[layer] for text in texts])
    return np.random.default_rng(0).permutation(x).reshape(8, batch, -1)


def relative_error(y: Array, target: Array) -> Array:
    """The mean over tokens of the squared error, relative to the token's target."""
    return jnp.mean(jnp.sum((y - target) ** 2, axis=-1) / jnp.sum(target**2, axis=-1))


@nnx.jit(donate_argnums=(0, 1))
def train_step(student: MoE, optimizer: nnx.Optimizer, x: Array, target: Array) -> Array:
    def loss(student: MoE) -> Array:
        y, routing = student(x, return_routing=True)
        imbalance = mm.load_balancing_loss(routing.logits, routing.topk_ids)
        return relative_error(y, target) + BALANCE_WEIGHT * imbalance

    value, gradients = nnx.value_and_grad(loss)(student)
    optimizer.update(student, gradients)
    return value


def train(arguments: argparse.Namespace) -> None:
    if arguments.devices > jax.device_count():
        raise ValueError(f"there are {jax.device_count()} devices; pass that as --devices")
    mesh = jax.make_mesh((arguments.devices,), ("ep",), (jax.sharding.AxisType.Explicit,))
    checkpoint, layer = Checkpoint(arguments.model), arguments.layer
    teacher = MoE.from_pretrained(checkpoint, layer, quantize=False, dtype=jnp.float32, mesh=mesh)
    student = MoE.from_pretrained(
        checkpoint,
        layer,
        quantize=False,  # float32 master weights,
        dtype=jnp.float32,
        compute_dtype=jnp.float8_e4m3fn,  # quantised anew in every step
        top_k=max(teacher.config.top_k // 2, 1),
        mesh=mesh,
    )
    batches = examples(checkpoint, layer, arguments.batch)

    with jax.set_mesh(mesh):
        sharded = [jax.device_put(x, jax.P("ep")) for x in batches]
        (held_out, wanted), *pairs = [(x, teacher(x)) for x in sharded]
        before = relative_error(student(held_out), wanted)
        optimizer = nnx.Optimizer(student, optax.adam(arguments.learning_rate), wrt=nnx.Param)
        for step in range(arguments.steps):
            loss = train_step(student, optimizer, *pairs[step % len(pairs)])
            print(f"step {step + 1:3}  loss {loss:.4f}", flush=True)
        after = relative_error(student(held_out), wanted)
    print(f"error on held-out tokens: {before:.4f} before, {after:.4f} after")


def main() -> None:
    arguments = parse_arguments()
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    try:
        train(arguments)
    except (FileNotFoundError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
