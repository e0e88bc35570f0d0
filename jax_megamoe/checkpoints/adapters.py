"""LoRA adapters for a checkpoint's blocks: new ones, and the safetensors file that keeps them."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays, Weight


def new_adapters(config: MoEConfig, layer: int, key: jax.Array | None) -> Arrays:
    """They leave the block's result as it is. A layer's are the same alone and in a stack."""
    arrays: Arrays = {}
    for number, weight in enumerate(config.adapter_weights()):
        own = jax.random.fold_in(jax.random.key(0) if key is None else key, layer)
        arrays |= config.draw(weight, jax.random.fold_in(own, number), _unannotated)
    return arrays


def file_at(path: str | os.PathLike) -> Path:
    """`path`, or the adapters' file in that folder."""
    path = Path(path).expanduser()
    return path / "adapters.safetensors" if path.is_dir() else path


def tensor_name(block: StoredBlock, weight: Weight) -> str:
    return f"{block.layer_prefix}{block.module}experts.{weight.name}"


def metadata_of(config: MoEConfig) -> dict[str, str]:
    alpha = config.lora_alpha or config.lora_rank
    return {"lora_rank": str(config.lora_rank), "lora_alpha": str(float(alpha))}


class AdapterFile:
    """What `save_adapters` wrote."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = file_at(path)
        if not self.path.is_file():
            raise FileNotFoundError(f"{self.path} is missing")
        try:
            self._file = safetensors.safe_open(self.path, "numpy")
            metadata = self._file.metadata() or {}
            rank, alpha = int(metadata["lora_rank"]), float(metadata["lora_alpha"])
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"{self.path} is not a file from save_adapters ({error!r})") from error
        self._options = {"lora_rank": rank, "lora_alpha": alpha}

    def with_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given`, with the file's `lora_rank`, and its `lora_alpha` unless another is given."""
        rank = self._options["lora_rank"]
        if given.get("lora_rank", rank) != rank:
            raise ValueError(f"lora_rank={given['lora_rank']!r}, but {self.path} has rank {rank}")
        return self._options | given

    def check(self, block: StoredBlock, config: MoEConfig) -> None:
        """Raises unless the file has adapters that fit this block."""
        names = set(self._file.keys())
        for weight in config.adapter_weights():
            if (name := tensor_name(block, weight)) not in names:
                raise ValueError(f"{self.path} has no {name}: it is for other layers or models")
            if (shape := tuple(self._file.get_slice(name).get_shape())) != weight.shape:
                raise ValueError(
                    f"{name} in {self.path} has shape {shape}, but {block.checkpoint.name} needs "
                    f"{weight.shape}"
                )

    def read(self, block: StoredBlock, config: MoEConfig) -> HostArrays:
        return {
            weight.name: np.array(self._file.get_tensor(tensor_name(block, weight)), weight.dtype)
            for weight in config.adapter_weights()
        }


def _unannotated(value: jax.Array) -> tuple[jax.Array, None]:
    return value, None
