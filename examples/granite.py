"""Granite-MoE as a small decoder in plain JAX, whose MoE layers are one stacked `MoE` block."""

import dataclasses
import os
import pydoc_data.topics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from tokenizers import Tokenizer

import jax_megamoe as mm
from jax_megamoe.checkpoints import Checkpoint
from jax_megamoe.nnx import MoE

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_AXIS = "ep"
FORMATS = ("bf16", "fp8", "mxfp4", "int4", "int8")

_WIDTH_STEP = 16  # Hopper's matmul takes multiples of this, and Granite has 49,155 tokens.


class Settings(NamedTuple):
    """What the decoder needs of config.json, under its names there."""

    num_attention_heads: int
    num_key_value_heads: int
    num_experts_per_tok: int
    rms_norm_eps: float
    rope_theta: float
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    vocab_size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Granite:
    """The weights. Those of `layers` and `moe` lead with an axis of layers."""

    embedding: Array | mm.QArray
    norm: Array
    layers: dict[str, Any]
    moe: MoE
    settings: Settings = dataclasses.field(metadata={"static": True})

    @property
    def mesh(self) -> Mesh | None:
        return self.moe.config.mesh


class Cache(NamedTuple):
    """Keys `[layers, heads, positions, size]`, and values with the last two axes swapped."""

    keys: Array
    values: Array


def load(
    checkpoint: Checkpoint | str | os.PathLike = NAME,
    *,
    format: str | None = None,
    compute_dtype: DTypeLike | None = None,
    fp8_experts: bool = True,
    int8_dense: bool = True,
    num_layers: int | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Granite:
    """Reads the model, or its first `num_layers`, with the experts sharded over `mesh` if given.

    Args:
        format: of the experts, one of `FORMATS`. Without it they are FP8, or with
            `fp8_experts=False` the checkpoint's own floats.
        compute_dtype: of the experts' rows, as in `mega_moe`. The hidden states are float32.
        int8_dense: keeps the attention matrices and the embedding in one byte each, with a scale
            per row, since decoding is bound by reading weights.
        **options: of `MoE.from_pretrained`, such as `implementation`, `lora_rank` and `adapters`.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    settings = read_settings(checkpoint)
    numbers = range(num_layers or checkpoint.config["num_hidden_layers"])
    moe = MoE.from_pretrained(
        checkpoint,
        numbers,
        quantize=False if format == "bf16" else format or fp8_experts,
        param_dtype=jnp.bfloat16 if format == "bf16" else None,
        router_dtype=jnp.float32,
        compute_dtype=compute_dtype,
        mesh=mesh,
        **options,
    )

    def read(*names: str) -> np.ndarray:
        return np.concatenate([checkpoint[f"{name}.weight"] for name in names])

    def dense(matrix: np.ndarray) -> Array | mm.QArray:
        return mm.quantize(matrix, jnp.int8, (1, None)) if int8_dense else matrix.astype("float32")

    def gain(name: str) -> np.ndarray:
        return checkpoint[f"{name}.weight"].astype(np.float32)

    def layer(prefix: str) -> dict[str, Any]:
        return {
            "attention_norm": gain(f"{prefix}.input_layernorm"),
            "qkv": dense(read(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv"))),
            "out": dense(read(f"{prefix}.self_attn.o_proj")),
            "moe_norm": gain(f"{prefix}.post_attention_layernorm"),
        }

    layers = _stack([layer(f"model.layers.{number}") for number in numbers])
    padding = ((0, -settings.vocab_size % _WIDTH_STEP), (0, 0))
    embedding = dense(np.pad(read("model.embed_tokens"), padding))
    everywhere = mesh and NamedSharding(mesh, jax.P())
    return Granite(
        *jax.device_put((embedding, gain("model.norm"), layers), everywhere), moe, settings
    )


def generate(model: Granite, prompt: list[int], max_tokens: int) -> Iterator[int]:
    """The likeliest next token, `max_tokens` times. Everything is compiled before the first."""
    start, cache = len(prompt) - 1, empty_cache(model, len(prompt) + max_tokens)
    token = np.array(prompt[start:], np.int32)
    if start:
        cache = _prefill(model, cache, np.array(prompt[:start], np.int32))
    token, cache = _decode(model, cache, token, start)
    for position in range(start + 1, start + max_tokens):
        # The next step is under way while the caller deals with this token.
        current = token
        token, cache = _decode(model, cache, current, position)
        yield np.asarray(current).item()
    yield np.asarray(token).item()


@jax.jit
def logits(model: Granite, tokens: Array, mask: Array | None = None) -> Array:
    """`[T, vocabulary]`, for a whole text. `mask` is false for any padding after it."""
    return _head(model, _decoder(model, empty_cache(model, len(tokens)), tokens, 0, mask)[0])


@jax.jit
def moe_inputs(model: Granite, tokens: Array) -> Array:
    """What each MoE block sees of a text: `[layers, T, hidden]`."""
    return _decoder(model, empty_cache(model, len(tokens)), tokens, 0)[2]


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    return Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))


def sample_text(checkpoint: Checkpoint, count: int) -> np.ndarray:
    """The first `count` tokens of prose that every machine has: Python's language reference."""
    chapters = ("objects", "execmodel", "exceptions", "types", "specialnames")
    text = "\n".join(pydoc_data.topics.topics[chapter] for chapter in chapters)
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokens = tokenizer_of(checkpoint).encode("\n\n".join(paragraphs)).ids
    if count > len(tokens):
        raise ValueError(f"the sample text has {len(tokens)} tokens, fewer than {count}")
    return np.array(tokens[:count], np.int32)


def empty_cache(model: Granite, positions: int) -> Cache:
    layers, hidden = model.layers["moe_norm"].shape
    heads, kv_heads = model.settings.num_attention_heads, model.settings.num_key_value_heads
    size = hidden // heads
    shapes = (layers, kv_heads, positions, size), (layers, kv_heads, size, positions)
    everywhere = model.mesh and NamedSharding(model.mesh, jax.P())
    return Cache(*(jnp.zeros(shape, jnp.float32, device=everywhere) for shape in shapes))


@partial(jax.jit, donate_argnames="cache")
def _prefill(model: Granite, cache: Cache, tokens: Array) -> Cache:
    return _decoder(model, cache, tokens, 0)[1]


@partial(jax.jit, donate_argnames="cache")
def _decode(model: Granite, cache: Cache, token: Array, position: Array) -> tuple[Array, Cache]:
    x, cache, _ = _decoder(model, cache, token, position)
    return jnp.argmax(_head(model, x), axis=-1), cache


def _decoder(model: Granite, *args: Any) -> tuple[Array, Cache, Array]:
    if model.mesh is None:
        return _decoder_on_rank(model, *args)
    # Each rank has all the tokens and its own experts, and the block sums over the ranks.
    in_specs = (_specs(model), *[jax.P()] * len(args))
    sharded = jax.shard_map(_decoder_on_rank, mesh=model.mesh, in_specs=in_specs, out_specs=jax.P())
    return sharded(model, *args)


def _decoder_on_rank(
    model: Granite, cache: Cache, tokens: Array, start: Array, mask: Array | None = None
) -> tuple[Array, Cache, Array]:
    """Runs `tokens`, which stand at positions from `start` on, through every layer."""
    settings = model.settings
    rotation = _rotation(settings, start + jnp.arange(len(tokens)), cache.keys.shape[-1])

    # A slice of the experts would be a copy. Adapters are sliced, so that their gradients are too.
    graph, adapters, stacks = nnx.split(model.moe, nnx.LoRAParam, ...)

    def block(carry: tuple[Array, Cache], step: tuple) -> tuple[tuple, Array]:
        (x, cache), (index, layer, own_adapters) = carry, step

        def linear(x: Array, name: str) -> Array:
            # Taking a layer's matrix from the stack copies it, which would dominate one token.
            is_decoding = len(x) == 1
            return (
                _linear_at(x, model.layers[name], index) if is_decoding else _linear(x, layer[name])
            )

        qkv = linear(_rms_norm(settings, x, layer["attention_norm"]), "qkv")
        mixed, cache = _attend(settings, qkv, rotation, cache, index, start)
        x += settings.residual_multiplier * linear(mixed, "out")

        moe_input = _rms_norm(settings, x, layer["moe_norm"])
        moe = nnx.merge(graph, own_adapters, stacks)
        x += settings.residual_multiplier * moe(moe_input, layer=index, mask=mask)
        return (x, cache), moe_input

    rows = jax.tree.map(lambda leaf: leaf[tokens], model.embedding)
    x = settings.embedding_multiplier * _as_float(rows)
    indices = jnp.arange(len(cache.keys))
    (x, cache), seen = lax.scan(block, (x, cache), (indices, model.layers, adapters))
    return x, cache, seen


def _attend(
    settings: Settings, qkv: Array, rotation: tuple, cache: Cache, layer: Array, start: Array
) -> tuple[Array, Cache]:
    count, (_, kv_heads, positions, size) = len(qkv), cache.keys.shape
    heads = qkv.reshape(count, -1, size).swapaxes(0, 1)
    rotated = _rotate(heads[:-kv_heads], *rotation)
    q, k, v = rotated[:-kv_heads], rotated[-kv_heads:], heads[-kv_heads:]
    cache = Cache(
        lax.dynamic_update_slice(cache.keys, k[None], (layer, 0, start, 0)),
        lax.dynamic_update_slice(cache.values, v.mT[None], (layer, 0, 0, start)),
    )
    q = q.reshape(kv_heads, -1, count, size) * settings.attention_multiplier
    scores = jnp.einsum("hgtk,hpk->hgtp", q, cache.keys[layer])
    visible = jnp.arange(positions) <= start + jnp.arange(count)[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = jnp.einsum("hgtp,hkp->hgtk", weights, cache.values[layer])
    return jnp.moveaxis(mixed, 2, 0).reshape(count, -1), cache


def _rotation(settings: Settings, positions: Array, size: int) -> tuple[Array, Array]:
    frequencies = settings.rope_theta ** -(np.arange(0, size, 2) / size)
    angles = positions[:, None] * frequencies.astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _rms_norm(settings: Settings, x: Array, gain: Array) -> Array:
    return gain * x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + settings.rms_norm_eps)


def _head(model: Granite, x: Array) -> Array:
    x = _rms_norm(model.settings, x, model.norm)
    scores = _linear(x, model.embedding)[:, : model.settings.vocab_size]
    return scores / model.settings.logits_scaling


def _linear(x: Array, matrix: Array | mm.QArray) -> Array:
    """`x @ matrix.T`."""
    return mm.matmul(_rows_for(matrix, x), matrix, transpose_w=True, out_dtype=x.dtype)


def _linear_at(x: Array, stack: Array | mm.QArray, index: Array) -> Array:
    """`x @ stack[index].T`, in place: a grouped product in which one group has all the rows."""
    sizes = len(x) * jax.nn.one_hot(index, stack.shape[0], dtype=jnp.int32)
    rows = _rows_for(stack, x)
    return mm.ragged_dot(rows, stack, sizes, transpose_rhs=True, preferred_element_type=x.dtype)


def _rows_for(matrix: Array | mm.QArray, x: Array) -> Array:
    """Tensor cores multiply int8 weights by 16-bit rows."""
    return x.astype(jnp.bfloat16) if isinstance(matrix, mm.QArray) else x


def _as_float(matrix: Array | mm.QArray) -> Array:
    return mm.dequantize(matrix) if isinstance(matrix, mm.QArray) else matrix


def _specs(model: Granite) -> Granite:
    replicated = jax.tree.map(lambda _: jax.P(), model)
    graph, state = nnx.split(model.moe)
    return dataclasses.replace(replicated, moe=nnx.merge(graph, nnx.get_partition_spec(state)))


def _stack(layers: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def read_settings(checkpoint: Checkpoint) -> Settings:
    config = {**checkpoint.config, **(checkpoint.config.get("rope_parameters") or {})}
    expected = {
        "model_type": "granitemoe",
        "hidden_act": "silu",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "rope_type": "default",
        "rope_scaling": None,
    }
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(
                f"this example needs {key}={value!r}; {checkpoint.name} has {config[key]!r}"
            )
    return Settings(*(config[key] for key in Settings._fields))
