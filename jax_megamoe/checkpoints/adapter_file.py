"""The single file of adapters that release 0.1.0 wrote. It is read, and no longer written."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.factors import Factors, LayerAdapters
from jax_megamoe.checkpoints.shards import Raw, Shard
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.config import adapter_keys

NAME = "adapters.safetensors"


class AdapterFile:
    """It holds a block's own entries, under the checkpoint's names for the layers' blocks."""

    def __init__(self, path: Path, block: StoredBlock, config: MoEConfig) -> None:
        self.name, self._block, self._like = str(path), block, config
        self.config: dict[str, Any] = {}
        try:
            self._shard = Shard(path)
            self._alpha = float(self._shard.metadata["lora_alpha"])
        except (ValueError, KeyError) as error:
            raise ValueError(
                f"{path} is not a file from save_adapters ({error!r}); for PEFT's adapters, give "
                "their folder"
            ) from error
        self._layers: dict[int, dict[str, str]] = {}
        before = re.escape(block.layer_prefix.removesuffix(f"{block.layer}."))
        for name in self._shard.names:
            found = re.fullmatch(rf"{before}(\d+)\.{re.escape(block.module)}experts\.(\w+)", name)
            if found is None:
                raise ValueError(f"{path} has {name}: it is for another model")
            self._layers.setdefault(int(found[1]), {})[found[2]] = name

    @property
    def layers(self) -> list[int]:
        return sorted(self._layers)

    def check_whole(self, layer: int) -> None:
        """It holds nothing that a block would leave out."""

    def rest(self) -> tuple[dict[str, Any], dict[str, Raw]]:
        return {}, {}

    def read(self, layer: int) -> LayerAdapters:
        like, matrices = self._like, {}
        for matrix in like.matrices:
            names = [self._layers[layer].get(key, key) for key in adapter_keys(matrix)]
            a, b = (np.array(self._shard.tensor(name), np.float32) for name in names)
            outputs, inputs = (like.intermediate, like.routed_features)[
                :: -1 if matrix == "down" else 1
            ]
            count, rank = like.num_experts, a.shape[1]
            if (a.shape, b.shape) != (needed := ((count, rank, inputs), (count, outputs, rank))):
                raise ValueError(
                    f"{names[0]} and its b in {self.name} have shapes {a.shape} and {b.shape}, but "
                    f"{self._block.checkpoint.name} needs {needed[0]} and {needed[1]}"
                )
            matrices[matrix] = Factors(a, b, self._alpha)
        return LayerAdapters(self.name, matrices, {})
