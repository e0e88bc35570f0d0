"""A folder of PEFT's LoRA adapters: what it holds for the routed experts, and writing it anew."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.checkpoints.factors import Factors, LayerAdapters, joined, split
from jax_megamoe.checkpoints.families.settings import sections
from jax_megamoe.checkpoints.files import Files
from jax_megamoe.checkpoints.layouts import PER_EXPERT, Layout, Stored, separate
from jax_megamoe.checkpoints.schemes import FLOATS
from jax_megamoe.checkpoints.shards import Raw, Shard, write_shard
from jax_megamoe.checkpoints.transaction import Transaction
from jax_megamoe.layers.moe import MoEConfig

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_ROOT = "base_model.model."
_NOTES = "jax_megamoe.layers"  # in the header, which PEFT does not carry over when it saves anew
_FACTOR = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_([AB])\.weight")
_UNGATED = separate("experts.", None, "up_proj", "down_proj", stacked=True)
# These leave the base weights as they are. Others, such as PiSSA, tune over changed ones.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|lora_bias|fan_in_fan_out|layer_replication|alora_invocation_tokens|"
    r"(arrow|kasa|monteclora)_config"
)


@dataclass
class _Layer:
    """The tensors of one layer's block.

    Attributes:
        pairs: by a module's name in the block, the names of A and B, innermost wrapper first.
        others: those that are no adapter of the routed experts.
    """

    pairs: dict[str, dict[int, dict[str, str]]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)


class PeftFolder:
    """Adapters for the model of `block`, whose blocks are like `config`."""

    def __init__(self, files: Files, block: StoredBlock, config: MoEConfig) -> None:
        self.name, self._block, self._like = files.name, block, config
        self.config = files.read_json(CONFIG)
        self._shard = Shard(files.path(WEIGHTS))
        self._notes = json.loads(self._shard.metadata.get(_NOTES, "{}"))
        self._linears = {
            stored.stem.format(expert=expert): (stored, expert)
            for layout in (*PER_EXPERT, *block.family.experts)
            for stored in layout
            for expert in range(0 if stored.stacked else config.num_experts)
        }
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._sort_tensors()

    @property
    def layers(self) -> list[int]:
        """Those whose routed experts have adapters."""
        return sorted(number for number, layer in self._layers.items() if layer.pairs)

    def check_whole(self, layer: int) -> None:
        """Raises if that layer's block has tensors which a block of ours would leave out."""
        if self._layers[layer].pairs or self._layers[layer].others:
            self._check_plain_lora()
        if others := self._layers[layer].others:
            raise ValueError(
                f"{self.name} has {others[0]}, but a block holds adapters only on its routed "
                "experts: merge them with PEFT first, or pass adapters=False to go without"
            )

    def read(self, layer: int) -> LayerAdapters:
        self._check_plain_lora()
        note = self._notes.get(str(layer), {})
        parts: dict[str, dict[int | None, Factors]] = defaultdict(dict)
        for module, pairs in self._layers[layer].pairs.items():
            if module in self._linears:
                stored, expert = self._linears[module]
                for name, factors in split(self._linear(pairs[0], stored), stored).items():
                    parts[name][expert] = factors
                continue
            for stored, factors in self._stacks(module, pairs).items():
                for name, own in split(factors, stored, note.get("matrices")).items():
                    parts[name][None] = own
        count = self._like.num_experts
        matrices = {n: p[None] if None in p else Factors.stack(p, count) for n, p in parts.items()}
        return LayerAdapters(self.name, matrices, note.get("options", {}))

    def rest(self) -> tuple[dict[str, Any], dict[str, Raw]]:
        """The config and tensors of the rest of the model, such as attention's adapters."""
        pairs = (
            p for layer in self._layers.values() for m in layer.pairs.values() for p in m.values()
        )
        own = {name for pair in pairs for name in pair.values()}
        tensors = {name: self._shard.raw(name) for name in self._shard.names if name not in own}
        if not tensors:
            return {}, {}
        self._check_plain_lora()
        stacks = {s.stem.rpartition(".")[2] for s in _parameters(self._block, self._like)}
        targets = self.config.get("target_parameters") or ()
        config = self.config | {
            "target_parameters": [t for t in targets if t.rpartition(".")[2] not in stacks]
        }
        if any(m in self._linears for layer in self._layers.values() for m in layer.pairs):
            found = filter(None, (_FACTOR.fullmatch(n.removeprefix(_ROOT)) for n in tensors))
            config["target_modules"] = sorted({factor[1] for factor in found})
        return config, tensors

    def _sort_tensors(self) -> None:
        block, modules = self._block, self._block.family.modules
        prefixes = (*block.family.layers, modules.layers, modules.inner_layers)
        in_a_layer = re.compile(rf"(?:{'|'.join(map(re.escape, prefixes))})(\d+)\.(.*)")
        stacks = {stored.stem.rpartition(".")[0] for stored in _parameters(block, self._like)}
        for name in self._shard.names:
            if (found := in_a_layer.fullmatch(name.removeprefix(_ROOT))) is None:
                continue
            layer, within = self._layers[int(found[1])], found[2]
            factor = _FACTOR.fullmatch(within)
            blocks = (*block.family.blocks, modules.block) if factor else ()
            names = (factor[1].removeprefix(b) for b in blocks if factor and within.startswith(b))
            module = next((n for n in names if n in stacks or n in self._linears), None)
            if factor and module:
                pair = layer.pairs.setdefault(module, {}).setdefault(-factor[2].count("."), {})
                pair[factor[3]] = name
            elif block.is_part(within):
                layer.others.append(name)

    def _check_plain_lora(self) -> None:
        config = self.config
        unusual = {
            key: value for key, value in config.items() if value and _VARIANTS.fullmatch(key)
        }
        for key, plain in {"peft_type": ("LORA",), "init_lora_weights": _PLAIN_INITS}.items():
            unusual |= {} if config.get(key, True) in plain else {key: config.get(key)}
        if unusual:
            named = ", ".join(f"{key}={value!r}" for key, value in unusual.items())
            raise ValueError(
                f"{CONFIG} of {self.name} has {named}, and only plain LoRA and rsLoRA are "
                "supported: merge these adapters into the model with PEFT first"
            )

    def _linear(self, pair: dict[str, str], stored: Stored) -> Factors:
        """Of one expert."""
        (a, b), (outputs, inputs) = self._pair(pair), self._shape(stored)
        rank, alpha = self._rank_and_alpha(_module_of(pair))
        self._check_shapes(pair, a, b, [((rank, inputs), (outputs, rank))])
        return Factors(a[None], b[None], alpha)

    def _stacks(self, module: str, pairs: dict[int, dict[str, str]]) -> dict[Stored, Factors]:
        """PEFT wraps a module once for each parameter that is a target, in the module's order."""
        path, count = _module_of(next(iter(pairs.values()))), self._like.num_experts
        targets = self.config.get("target_parameters") or ()
        keys = {
            stored: f"{path}.{stored.stem.removeprefix(module + '.')}"
            for stored in _parameters(self._block, self._like)
            if stored.stem.startswith(f"{module}.")
        }
        keys = {s: k for s, k in keys.items() if any(f".{k}".endswith(f".{t}") for t in targets)}
        if len(keys) != len(pairs):
            raise ValueError(
                f"{self.name} has {len(pairs)} adapters on {path}, but its target_parameters name "
                f"{len(keys)} of that module's parameters"
            )
        found, orders = {}, {False, True}
        for (stored, key), (_, pair) in zip(keys.items(), sorted(pairs.items()), strict=True):
            (a, b), (rank, alpha) = self._pair(pair), self._rank_and_alpha(key)
            sides = self._shape(stored), self._shape(stored)[::-1]
            shapes = [
                ((count * rank, inputs), (outputs, count * rank)) for outputs, inputs in sides
            ]
            self._check_shapes(pair, a, b, [shapes[swapped] for swapped in sorted(orders)])
            orders = {swapped for swapped in orders if shapes[swapped] == (a.shape, b.shape)}
            by_expert = b.reshape(len(b), rank, count).transpose(2, 0, 1)
            found[stored] = Factors(a.reshape(count, rank, -1), by_expert, alpha)
        swapped = orders.pop() if len(orders) == 1 else self._swaps_squares(path)
        return {stored: f.transposed() if swapped else f for stored, f in found.items()}

    def _swaps_squares(self, path: str) -> bool:
        """Which side of a stack PEFT takes for its input changed in 0.19.0, and in 0.19.1."""
        version = tuple(map(int, re.findall(r"\d+", self.config.get("peft_version") or "")[:3]))
        if not self._notes and version < (0, 19, 1):
            raise ValueError(
                f"{self.name} adapts only square matrices of {path}, and PEFT before 0.19.1 wrote "
                "it, so nothing says which way they lie: merge them with that version of PEFT"
            )
        return self._block.family.modules.swapped

    def _rank_and_alpha(self, key: str) -> tuple[int, float]:
        """With the alpha that plain LoRA would need."""

        def setting(name: str, patterns: str) -> Any:
            values = (self.config.get(patterns) or {}).items()
            found = (value for pattern, value in values if re.match(rf"(.*\.)?({pattern})$", key))
            return next(found, self.config.get(name, 8))

        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        return rank, alpha * math.sqrt(rank) if self.config.get("use_rslora") else alpha

    def _pair(self, pair: dict[str, str]) -> list[np.ndarray]:
        if len(pair) != 2:
            raise ValueError(
                f"{self.name} has {next(iter(pair.values()))}, but not its other factor"
            )
        tensors = {name: self._shard.tensor(name) for name in (pair["A"], pair["B"])}
        for name, tensor in tensors.items():
            if tensor.dtype not in FLOATS:
                raise ValueError(f"{name} in {self.name} is {tensor.dtype}; it must be floats")
        return [tensor.astype(np.float32) for tensor in tensors.values()]

    def _shape(self, stored: Stored) -> tuple[int, int]:
        return self._block.routed(self._like).shape(stored)

    def _check_shapes(self, pair: dict[str, str], a: Any, b: Any, allowed: list[tuple]) -> None:
        if (a.shape, b.shape) not in allowed:
            raise ValueError(
                f"{pair['A']} and its B in {self.name} have shapes {a.shape} and {b.shape}, but "
                f"their rank and {self._block.checkpoint.name} need {allowed[0][0]} and "
                f"{allowed[0][1]}"
            )


def write_folder(
    transaction: Transaction,
    layers: Mapping[int, LayerAdapters],
    block: StoredBlock,
    like: MoEConfig,
    config: dict[str, Any],
    tensors: dict[str, Raw],
) -> None:
    """Writes those layers' adapters, beside other `tensors` that `config` describes."""
    modules, model = block.family.modules, block.checkpoint.config
    is_inner = len(sections(model)) > 1 or "vision_config" in model
    tensors, ranks, alphas, notes = dict(tensors), {}, {}, {}
    for layer, adapters in sorted(layers.items()):
        prefix = f"{modules.inner_layers if is_inner else modules.layers}{layer}.{modules.block}"
        notes[layer] = {"matrices": list(adapters.matrices), "options": adapters.options}
        wrappers: dict[str, int] = defaultdict(int)
        for stored in reversed(_parameters(block, like)):
            if (factors := joined(adapters.matrices, stored)) is None:
                continue
            a, b, alpha = factors.transposed() if modules.swapped else factors
            key, rank = prefix + stored.stem, factors.rank
            ranks[key] = rank
            alphas[key] = alpha / math.sqrt(rank) if config.get("use_rslora") else alpha
            module = key.rpartition(".")[0]
            stem = _ROOT + module + ".base_layer" * wrappers[module]
            wrappers[module] += 1
            tensors[f"{stem}.lora_A.weight"] = Raw.of(a.reshape(-1, a.shape[-1]))
            tensors[f"{stem}.lora_B.weight"] = Raw.of(b.transpose(1, 2, 0).reshape(b.shape[1], -1))

    is_causal = any(name.endswith("ForCausalLM") for name in model.get("architectures") or ())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_causal else None,
        "r": next(iter(ranks.values()), None),
        "lora_alpha": next(iter(alphas.values()), None),
        "target_modules": [],
    } | config
    for name, patterns, own in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        older = config.get(patterns) or {}
        exact = {
            re.escape(key): value for key, value in own.items() if older or value != config[name]
        }
        config[patterns] = exact | {k: v for k, v in older.items() if k not in exact}
    config["target_parameters"] = [*(config.get("target_parameters") or ()), *sorted(ranks)]
    config["lora_dropout"] = 0.0  # PEFT refuses any beside target_parameters
    transaction.write_json(CONFIG, config)
    write_shard(transaction.path(WEIGHTS), tensors, {_NOTES: json.dumps(notes)})


def _parameters(block: StoredBlock, config: MoEConfig) -> Layout:
    return block.family.modules.parameters if config.gated else _UNGATED


def _module_of(pair: dict[str, str]) -> str:
    name = next(iter(pair.values())).removeprefix(_ROOT)
    return re.sub(r"(\.base_layer)*\.lora_[AB]\.weight$", "", name)
