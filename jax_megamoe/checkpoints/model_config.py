"""The config.json of a saved copy, from which a loader must get the block that was saved."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_megamoe.checkpoints.block import StoredBlock, locate
from jax_megamoe.checkpoints.families import Key, ModelConfig
from jax_megamoe.checkpoints.families.settings import sections
from jax_megamoe.checkpoints.files import Json
from jax_megamoe.layers.base import LayerConfig
from jax_megamoe.layers.moe import MoEConfig

_DTYPE_KEYS = ("dtype", "torch_dtype")
# The options that say how a block is held and run, and not what model it is.
_OF_THE_RUN = {
    *(option.name for option in fields(LayerConfig)),
    *("compute_dtype", "router_init", "router_dtype", "tensor_axis", "fsdp_axis", "origin"),
    *("lora_rank", "lora_alpha", "lora_matrices", "num_layers", "num_places", "exchange"),
}


def other_options(blocks: Sequence[StoredBlock], config: MoEConfig) -> dict[str, Any]:
    """Those in which `config` is another model than its checkpoint describes."""
    own = {f.name: getattr(config, f.name) for f in fields(config) if f.name not in _OF_THE_RUN}
    described = [_described(block, own) for block in blocks]
    return {name: v for name, v in own.items() if any(v != getattr(d, name) for d in described)}


def _described(block: StoredBlock, own: dict[str, Any]) -> MoEConfig:
    """By config.json. If that does not load alone, with those of `own` that a loader must give."""
    with contextlib.suppress(ValueError):
        return block.describe()
    for name in list(own):
        with contextlib.suppress(ValueError):
            block.describe(**(fewer := {other: own[other] for other in own if other != name}))
            own = fewer
    return block.describe(**own)


def describing(blocks: Sequence[StoredBlock], config: MoEConfig) -> Json:
    """config.json with the block's options. They hold for every layer, so all must be saved."""
    block, json = blocks[0], copy.deepcopy(blocks[0].checkpoint.config)
    options = other_options(blocks, config)
    for name, value in options.items():
        key = block.family.options.get(name)
        if not isinstance(key, Key) or key.values or not isinstance(value, int | float):
            raise _unlike(block, name, value, "and no one key of it can say so")
        if rest := sorted(set(_layers_with_experts(block)) - {each.layer for each in blocks}):
            raise _unlike(block, name, value, f"and changing it would change layer {rest[0]} too")
        found = [(s, n) for s in sections(json) for n in key.spellings if n in s]
        for section, spelling in found or [(sections(json)[-1], key.spellings[0])]:
            section[spelling] = value  # type: ignore[index]
    for name, value in options.items():
        for each in blocks:
            if ModelConfig(json, "the copy", each.layer).read(block.family.options[name]) != value:
                raise _unlike(block, name, value, "and no one key of it can say so")
    return json


def keys_to_write(blocks: Sequence[StoredBlock], config: MoEConfig) -> set[str]:
    """Those that `describing` may change."""
    keys = map(blocks[0].family.options.get, other_options(blocks, config))
    return {name for key in keys if isinstance(key, Key) for name in key.spellings}


def with_room_for(json: Json, new: set[np.dtype], old: np.dtype) -> Json:
    """With a dtype in which transformers rounds none of `new`. `old` stands for an absent one."""
    json = copy.deepcopy(json)
    found = [(s, key) for s in sections(json) for key in _DTYPE_KEYS if isinstance(s.get(key), str)]
    for section, key in found or [(json, "dtype")]:
        wide = own = jnp.dtype(section.get(key) or old)
        for dtype in new:
            wide = jnp.promote_types(wide, dtype)
        if wide != own:
            section[key] = wide.name  # type: ignore[index]
    return json


def differing_keys(one: Json, other: Json) -> list[str]:
    """Apart from the dtype, which a save may widen."""
    first, second = (ModelConfig(json, "", -1).entries for json in (one, other))
    plain = (key for key in first | second if not isinstance(first.get(key), dict))
    return [k for k in plain if not k.endswith(_DTYPE_KEYS) and first.get(k) != second.get(k)]


def _layers_with_experts(block: StoredBlock) -> Iterator[int]:
    before = block.layer_prefix.removesuffix(f"{block.layer}.")
    numbers = {
        name.removeprefix(before).partition(".")[0] for name in block.checkpoint.names(before)
    }
    for number in map(int, filter(str.isdigit, numbers)):
        with contextlib.suppress(ValueError):
            yield locate(block.checkpoint, block.family, number).layer


def _unlike(block: StoredBlock, name: str, value: Any, why: str) -> ValueError:
    return ValueError(
        f"the block has {name}={value!r}, unlike config.json of {block.checkpoint.name}, {why}: "
        "give as source a copy of the model whose config.json describes the block"
    )
