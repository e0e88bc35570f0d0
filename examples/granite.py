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

_WIDTH_STEP = 16  # Hopper multiplies multiples of this, and Granite has 49,155 tokens.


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
    """Both are `[layers * heads, positions, size]`, in float16."""

    keys: Array
    values: Array


def load(
    checkpoint: Checkpoint | str | os.PathLike = NAME,
    *,
    format: str | None = None,
    compute_dtype: DTypeLike | None = None,
    fp8_experts: bool = True,
    round_dense: bool = True,
    num_layers: int | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Granite:
    """Reads the model, or its first `num_layers`, with the experts sharded over `mesh` if given.

    Args:
        format: of the experts, one of `FORMATS`. Without it they are FP8, or with
            `fp8_experts=False` the checkpoint's own floats.
        compute_dtype: of the experts' rows, as in `mega_moe`. The hidden states are float32.
        round_dense: quantises the attention matrices and the embedding too, by `dense_format`,
            since decoding is bound by reading weights. Otherwise they are float32.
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
        compute_dtype=compute_dtype,
        mesh=mesh,
        **options,
    )

    def read(*names: str) -> np.ndarray:
        return np.concatenate([checkpoint[f"{name}.weight"] for name in names])

    def dense(name: str, matrix: np.ndarray) -> Array | mm.QArray:
        if round_dense:
            return mm.quantize(matrix, dense_format(name, format))
        return matrix.astype(np.float32)

    def gain(name: str) -> np.ndarray:
        return checkpoint[f"{name}.weight"].astype(np.float32)

    def layer(prefix: str) -> dict[str, Any]:
        return {
            "attention_norm": gain(f"{prefix}.input_layernorm"),
            "qkv": dense("qkv", read(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv"))),
            "out": dense("out", read(f"{prefix}.self_attn.o_proj")),
            "moe_norm": gain(f"{prefix}.post_attention_layernorm"),
        }

    layers = _stack([layer(f"model.layers.{number}") for number in numbers])
    padding = ((0, -settings.vocab_size % _WIDTH_STEP), (0, 0))
    embedding = dense("embedding", np.pad(read("model.embed_tokens"), padding))
    everywhere = mesh and NamedSharding(mesh, jax.P())
    return Granite(
        *jax.device_put((embedding, gain("model.norm"), layers), everywhere), moe, settings
    )


def dense_format(name: str, format: str | None) -> str:
    """4 bits beside 4-bit experts, but for "qkv", where they would cost 5% of perplexity."""
    return "int4" if format in ("int4", "mxfp4") and name != "qkv" else "int8"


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
    return _head(model, _decoder(model, tokens, None, None, mask)[0])


@jax.jit
def moe_inputs(model: Granite, tokens: Array) -> Array:
    """What each MoE block sees of a text: `[layers, T, hidden]`."""
    return _decoder(model, tokens)[2]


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
    settings, layers = model.settings, model.moe.config.num_layers
    positions += -positions % _WIDTH_STEP
    shape = layers * settings.num_key_value_heads, positions, _head_size(model)
    everywhere = model.mesh and NamedSharding(model.mesh, jax.P())
    return Cache(*(jnp.zeros(shape, jnp.float16, device=everywhere) for _ in range(2)))


@partial(jax.jit, donate_argnames="cache")
def _prefill(model: Granite, cache: Cache, tokens: Array) -> Cache:
    return _decoder(model, tokens, cache)[1]


@partial(jax.jit, donate_argnames="cache")
def _decode(model: Granite, cache: Cache, token: Array, position: Array) -> tuple[Array, Cache]:
    x, cache, _ = _decoder(model, token, cache, position)
    return jnp.argmax(_head(model, x), axis=-1), cache


def _decoder(model: Granite, *args: Any) -> tuple[Array, Cache | None, Array]:
    if model.mesh is None:
        return _decoder_on_rank(model, *args)
    # Each rank has all the tokens and its own experts, and the block sums over the ranks.
    in_specs = (_specs(model), *[jax.P()] * len(args))
    sharded = jax.shard_map(_decoder_on_rank, mesh=model.mesh, in_specs=in_specs, out_specs=jax.P())
    return sharded(model, *args)


def _decoder_on_rank(
    model: Granite,
    tokens: Array,
    cache: Cache | None = None,
    position: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, Cache | None, Array]:
    """Runs the start of a text through every layer, or else one token at `position`."""
    settings, layers = model.settings, model.layers
    start = 0 if position is None else position
    rotation = _rotation(settings, start + jnp.arange(len(tokens)), _head_size(model))

    # A slice of a stack would be a copy. Adapters are sliced, so that their gradients are too.
    graph, adapters, stacks = nnx.split(model.moe, nnx.LoRAParam, ...)

    def block(carry: tuple[Array, Cache | None], step: tuple) -> tuple[tuple, Array]:
        (x, cache), (index, own_adapters) = carry, step

        normed = _rms_norm(settings, x, layers["attention_norm"][index])
        q, k, v = _heads(settings, _linear_at(model, normed, "qkv", index), rotation)
        cache = cache and _remember(cache, Cache(k, v), index, start)
        mixed = _attend(q, k, v) if position is None else _attend_to(cache, q, index, position)
        mixed = jnp.moveaxis(mixed, 2, 0).reshape(x.shape)
        x += settings.residual_multiplier * _linear_at(model, mixed, "out", index)

        moe_input = _rms_norm(settings, x, layers["moe_norm"][index])
        moe = nnx.merge(graph, own_adapters, stacks)
        x += settings.residual_multiplier * moe(moe_input, layer=index, mask=mask)
        return (x, cache), moe_input

    rows = jax.tree.map(lambda leaf: leaf[tokens], model.embedding)
    x = settings.embedding_multiplier * _as_float(rows)
    indices = jnp.arange(model.moe.config.num_layers)
    (x, cache), seen = lax.scan(block, (x, cache), (indices, adapters))
    return x, cache, seen


def _head_size(model: Granite) -> int:
    return len(model.norm) // model.settings.num_attention_heads


def _heads(settings: Settings, qkv: Array, rotation: tuple) -> tuple[Array, Array, Array]:
    """Keys and values `[heads, T, size]`, and the queries of each head, `[heads, n, T, size]`."""
    count = settings.num_key_value_heads
    heads = qkv.reshape(len(qkv), settings.num_attention_heads + 2 * count, -1).swapaxes(0, 1)
    rotated = _rotate(heads[:-count], *rotation)
    q, k, v = rotated[:-count], rotated[-count:], heads[-count:]
    return q.reshape(count, -1, *k.shape[1:]) * settings.attention_multiplier, k, v


def _attend(q: Array, k: Array, v: Array) -> Array:
    """Within a text. It is cut into a few parts, so that none meets the keys of a later one."""
    count, parts = k.shape[1], []
    for start in range(0, count, length := max(128, -(-count // 4))):
        end = min(start + length, count)
        scores = jnp.einsum("hntk,hpk->hntp", q[:, :, start:end], k[:, :end])
        visible = jnp.arange(end) <= jnp.arange(start, end)[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        parts.append(jnp.einsum("hntp,hpk->hntk", weights, v[:, :end]))
    return jnp.concatenate(parts, axis=2)


def _remember(cache: Cache, new: Cache, layer: Array, start: Array | int) -> Cache:
    def write(stack: Array, heads: Array) -> Array:
        place = layer * len(heads), start, 0
        return lax.dynamic_update_slice(stack, heads.astype(stack.dtype), place)

    return jax.tree.map(write, cache, new)


def _attend_to(cache: Cache, q: Array, layer: Array, position: Array) -> Array:
    """For one token. Each head of the cache is a group, and only those of this layer have rows."""
    heads, queries, _, size = q.shape
    sizes = queries * (jnp.arange(len(cache.keys)) // heads == layer)
    product = partial(mm.ragged_dot, group_sizes=sizes, preferred_element_type=q.dtype)
    scores = product(q.reshape(-1, size).astype(jnp.float16), cache.keys, transpose_rhs=True)
    weights = jax.nn.softmax(jnp.where(jnp.arange(scores.shape[1]) <= position, scores, -jnp.inf))
    return product(weights.astype(jnp.float16), cache.values).reshape(q.shape)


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
    rows = _rows_for(model, _rms_norm(model.settings, x, model.norm))
    scores = mm.matmul(rows, model.embedding, transpose_w=True, out_dtype=x.dtype)
    return scores[:, : model.settings.vocab_size] / model.settings.logits_scaling


def _linear_at(model: Granite, x: Array, name: str, index: Array) -> Array:
    """`x @ stack[index].T`, in place: a grouped product in which one group has all the rows."""
    stack, rows = model.layers[name], _rows_for(model, x)
    sizes = len(x) * jax.nn.one_hot(index, stack.shape[0], dtype=jnp.int32)
    return mm.ragged_dot(rows, stack, sizes, transpose_rhs=True, preferred_element_type=x.dtype)


def _rows_for(model: Granite, x: Array) -> Array | mm.QArray:
    """Quantised matrices meet int8 rows if the experts do, and otherwise bfloat16 ones."""
    if not isinstance(model.embedding, mm.QArray):
        return x
    if model.moe.config.compute_dtype == jnp.int8:
        return mm.quantize(x, jnp.int8, (1, 128))
    return x.astype(jnp.bfloat16)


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
