"""What a block adds to `updated`: its adapters and its placement."""

from dataclasses import replace

import jax

from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.moving import moved, placed_again
from jax_megamoe.layers.moe.places import PLACED
from jax_megamoe.layers.moe.routed import adapter_keys
from jax_megamoe.layers.state import Arrays
from jax_megamoe.layers.updating import check_untraced, updated


def updated_moe(config: MoEConfig, arrays: Arrays, source: MoEConfig, theirs: Arrays) -> Arrays:
    """The block's state, with the source's weights in the block's own places."""
    check_untraced(arrays, theirs)
    if config.lora_rank and source.lora_rank and config.lora_scale != source.lora_scale:
        raise ValueError(
            f"the source scales its adapters by {source.lora_scale}, and this layer by "
            f"{config.lora_scale}: give both the same lora_rank and lora_alpha"
        )
    with jax.set_mesh(None):
        if source.num_places:
            source, theirs = placed_again(source, theirs, None)
        merged = {}
        if not config.lora_rank:
            for name in source.adapted:
                a, b = adapter_keys(name)
                merged[name] = theirs[a], theirs[b], source.lora_scale
            source = replace(source, lora_rank=0)
        in_order = replace(config, num_places=None)
        entries = updated(in_order, config.as_run(arrays), source, theirs, merged)
        if (plan := config.checked_plan(arrays)) is None:
            return entries
        order = config.first_plan(config.num_experts)
        for key, spec in config.specs().items():
            if key.startswith(PLACED):
                entries[key] = moved(
                    config, entries.pop(key.removeprefix(PLACED)), spec, order, plan
                )
    return arrays | entries
