"""MoE blocks of a checkpoint, as the config and the arrays of a layer."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub.utils import tqdm

from jax_megamoe.checkpoints.adapters import adapter_state, read_adapters
from jax_megamoe.checkpoints.block import StoredBlock, as_layers, blocks_of
from jax_megamoe.checkpoints.checkpoint import Checkpoint
from jax_megamoe.checkpoints.destination import merged_at
from jax_megamoe.checkpoints.reading import as_stored, read_block
from jax_megamoe.checkpoints.stack import Stack
from jax_megamoe.checkpoints.weights import CannotKeepError
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.origin import Origin
from jax_megamoe.layers.state import Arrays, Weight

STORED = "stored"
"""As `quantize`, it keeps each matrix in the checkpoint's own format."""


def load_moe(
    repo_or_folder: str | os.PathLike | Checkpoint,
    layer: int | Sequence[int],
    *,
    quantize: bool | str = STORED,
    dtype: Any = None,
    param_dtype: Any = None,
    revision: str | None = None,
    model_type: str | None = None,
    adapters: str | os.PathLike | Literal[False] | None = None,
    key: jax.Array | None = None,
    **options: Any,
) -> tuple[MoEConfig, Arrays]:
    """Reads an MoE block, or a stack of them, without flax. `MoE.from_pretrained` is built on this.

    Only the shards that hold the block are fetched, and with a `mesh` each process reads only the
    experts of its own devices.

    Args:
        repo_or_folder: a Hub name, a folder, or an open `Checkpoint`.
        layer: counted from 0, as in the tensors' names. A sequence of layers gives a stack.
        quantize: "stored" changes no weight: it keeps the checkpoint's formats, which the config's
            `quantize` then names. If one matrix's experts differ in format, or the layer lacks
            that format, you get the same values as floats. The name of a format, such as "int4",
            rounds the experts to it. True is "fp8", and False gives floats.
        dtype: the dtype of the computation, and the default for `param_dtype`.
        param_dtype: the dtype of the float weights. With neither dtype, it is the widest that they
            are stored in, and dequantised ones count as float32. With `quantize=False` and a
            `compute_dtype`, its default is float32. A router that is stored in a finer dtype keeps
            it unless `router_dtype` is given, since rounding would send tokens to other experts.
        revision: a branch, tag or commit on the Hub.
        model_type: one of `FAMILIES`, in place of the one that config.json names.
        adapters: a folder or Hub name of PEFT's adapters. Those from `save_adapters` also bring the
            format and options that they were tuned with. By default they are any that lie beside
            the model, and False leaves those out.
        key: draws new adapters, with `lora_rank`. By default each layer has a fixed one.
        **options: any other option of `MoE`, such as `mesh`. It overrides config.json.

    Returns:
        The config, and the arrays by their names in the layer's state.

    Example:
        >>> config, arrays = load_moe("ibm-granite/granite-3.1-1b-a400m-instruct", 12)
        >>> experts_of(arrays).gate.shape
        (32, 512, 1024)
    """
    checkpoint = repo_or_folder
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint, revision=revision)
    elif revision not in (None, checkpoint.revision, checkpoint.commit):
        raise ValueError(f"revision={revision!r} comes too late: give it to Checkpoint")
    if isinstance(quantize, tuple):
        raise ValueError(
            f"quantize must be one format for all experts, or {STORED!r}; got {quantize}"
        )
    if options.pop("num_layers", None) is not None:
        raise TypeError("num_layers follows from layer: pass a sequence, such as range(24)")
    if options.get("num_places") is not None:
        raise TypeError("num_places follows from a placement: load the block, and then call place")
    layers, num_layers = as_layers(layer)
    blocks = blocks_of(checkpoint, layers, model_type)

    if not quantize and param_dtype is None and options.get("compute_dtype") is not None:
        param_dtype = jnp.float32  # masters, in which a small step is not rounded away
    dtypes = {"dtype": dtype, "param_dtype": param_dtype}
    options |= {name: value for name, value in dtypes.items() if value is not None}
    options |= {} if quantize == STORED else {"quantize": quantize}
    saved, options = read_adapters(adapters, blocks, options)
    resumed = os.path.realpath(os.path.expanduser(adapters)) if adapters else None
    origin = Origin(
        checkpoint.location, checkpoint.revision, checkpoint.commit, merged_at(blocks), resumed
    )
    config = _common_config(blocks, options | {"origin": origin})
    param_dtype = options.get("param_dtype") or options.get("dtype")

    def load(config: MoEConfig, keep: bool) -> tuple[MoEConfig, Arrays]:
        config.check()
        stack = Stack(replace(config, num_layers=num_layers))
        bar = tqdm(blocks, desc="Loading MoE layers", unit="layer") if num_layers else blocks
        for index, block in enumerate(bar):
            arrays = read_block(block, config, param_dtype, keep)
            arrays |= adapter_state(config, block.layer, saved.get(block.layer, {}), key)
            if num_layers is None:
                return _with_dtypes(config, arrays, param_dtype)
            stack.put(index, _with_dtypes(config, arrays, param_dtype)[1])
            checkpoint.release()
            del arrays
        return _with_dtypes(stack.config, stack.finished(), param_dtype)

    # One expert shows the formats. If another turns out to differ, all come as floats.
    if "quantize" not in options and (kept := as_stored(blocks[0], config)).quantize:
        with contextlib.suppress(CannotKeepError):
            return load(kept, keep=True)
    return load(config, keep=False)


def _common_config(blocks: Sequence[StoredBlock], options: dict[str, Any]) -> MoEConfig:
    """That of one layer. Raises unless they are all alike, and can share a stack."""
    configs = [block.describe(**options) for block in blocks]
    for block, own in zip(blocks, configs, strict=True):
        replace(own, compute_dtype=None).check()  # which may depend on the stored format
        if differences := [
            f"{option} is {value!r} and {getattr(own, option)!r}"
            for option, value in vars(configs[0]).items()
            if value != getattr(own, option)
        ]:
            raise ValueError(
                f"layers {blocks[0].layer} and {block.layer} of {block.checkpoint.name} cannot "
                f"share a stack, since {', '.join(differences)}: load each run of like layers on "
                "its own"
            )
    return configs[0]


def _with_dtypes(config: MoEConfig, arrays: Arrays, param_dtype: Any) -> tuple[MoEConfig, Arrays]:
    """Settles the parameters' dtypes. A rounded router would send some tokens to other experts."""

    def floats(weights: list[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight.trainable and not weight.adapter]

    def widest(weights: list[Weight]) -> np.dtype:
        return jnp.result_type(*(arrays[weight.name] for weight in floats(weights)))

    param_dtype = jnp.result_type(param_dtype or widest(config.weights()))
    router_dtype, stored = config.router_dtype, widest(config.router_weights())
    if router_dtype is None and jnp.finfo(stored).nmant > jnp.finfo(param_dtype).nmant:
        router_dtype = stored
    config = replace(config, param_dtype=param_dtype, router_dtype=router_dtype)
    for weight in floats(config.weights()):  # in place, so that no more than one is held twice
        arrays[weight.name] = arrays[weight.name].astype(weight.dtype)
    return config, arrays
