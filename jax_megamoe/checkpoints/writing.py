"""What the first process does in a save, while it holds the folder."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from huggingface_hub.utils import tqdm

from jax_megamoe.checkpoints import adapters, destination, model_config
from jax_megamoe.checkpoints.block import StoredBlock, locate
from jax_megamoe.checkpoints.checkpoint import CONFIG, Checkpoint
from jax_megamoe.checkpoints.factors import LayerAdapters
from jax_megamoe.checkpoints.files import Files
from jax_megamoe.checkpoints.reading import entries_that_differ, is_as_stored
from jax_megamoe.checkpoints.shards import Raw, write_shard
from jax_megamoe.checkpoints.tensors import Change, Recipe, change_of, recipes_of
from jax_megamoe.checkpoints.transaction import Transaction
from jax_megamoe.checkpoints.weights import HostArrays
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.config import adapter_keys


@dataclass(frozen=True)
class Save:
    """A block on its way into a folder.

    Attributes:
        blocks: where each of its layers lies in the source.
        config: of one layer.
        state_of: gives the state of the layer at an index of `blocks`.
    """

    transaction: Transaction
    blocks: list[StoredBlock]
    config: MoEConfig
    state_of: Callable[[int], HostArrays]

    @property
    def source(self) -> Checkpoint:
        return self.blocks[0].checkpoint

    def write_model(self, merge: bool, dtype: Any) -> None:
        """The source with the block in it. A copy that the folder holds already is changed."""
        transaction, source = self.transaction, self.source
        described = model_config.describing(self.blocks, self.config, source.config)
        held = destination.model_in(transaction.folder, source)
        blocks = self.blocks if held is None else self._blocks_in(held)
        if held is not None and held is not source:
            described = model_config.describing(blocks, self.config, held.config)
        if held is not source:
            destination.copy_companions(transaction, source)

        tuned: dict[int, LayerAdapters | None] = {block.layer: None for block in blocks}
        if self.config.lora_rank and not merge:
            tuned = {b.layer: self._adapters(index, {}) for index, b in enumerate(blocks)}
        old = self._adapters_in(Files(transaction.folder, CONFIG, None), held)
        if held is None and old is None:
            old = adapters.adapters_in(source, blocks[0], self.config)
        elif held is not source:
            self._check_keeps_adapters(old)
        self._write_adapters(tuned, old, str(transaction.folder))

        base = blocks[0].checkpoint
        dtypes = self._write_shards(blocks, held, merge, dtype)
        stored = base[blocks[0].name_of("router")].dtype
        new = dtypes if dtype is None else {np.dtype(dtype)}
        described = model_config.with_room_for(described, new, stored)
        if described != base.config:
            transaction.write_json(CONFIG, described)
        elif held is None:
            shutil.copyfile(base.path(CONFIG), transaction.path(CONFIG))

    def write_adapters(self) -> None:
        """Only the adapters, with the options that make the source's block into this one."""
        held = destination.model_in(self.transaction.folder, self.source)
        old = self._adapters_in(Files(self.transaction.folder, CONFIG, None), held)
        blocks = self.blocks if held is None else self._blocks_in(held)
        tuned, options = {}, self._options_to_restore(blocks)
        for index, block in enumerate(blocks):
            if others := entries_that_differ(block, self.config, self.state_of(index)):
                raise ValueError(
                    f"the block's {', '.join(others)} and that of layer {block.layer} in "
                    f"{block.checkpoint.name} differ, so the adapters alone would not give it "
                    "back: use save_pretrained, with merge=False to keep them apart"
                )
            tuned[block.layer] = self._adapters(index, options)
            block.checkpoint.release()
        self._write_adapters(tuned, old, held.location if held else None)

    def _blocks_in(self, held: Checkpoint) -> list[StoredBlock]:
        """The same blocks in the folder's model, which must be a copy of the source."""
        if held is self.source:
            return self.blocks
        own = {recipe.name for block in self.blocks for recipe in recipes_of(block, self.config)}
        options = model_config.other_options(self.blocks, self.config)
        free = model_config.keys_of(self.blocks[0].family, options)
        destination.check_is_copy(held, self.source, own, free)
        return [locate(held, block.family, block.layer) for block in self.blocks]

    def _write_shards(
        self, blocks: list[StoredBlock], held: Checkpoint | None, merge: bool, dtype: Any
    ) -> set[np.dtype]:
        """Returns the dtypes that config.json must have room for."""
        base, transaction = blocks[0].checkpoint, self.transaction
        recipes: dict[str, list[tuple[int, Recipe]]] = defaultdict(list)
        for index, block in enumerate(blocks):
            for recipe in self._writable(index, block, merge):
                recipes[base.file_of(recipe.name)].append((index, recipe))
        finer = held and destination.FinerWeights(held, self.source, self.config.origin)
        dtypes, growth = set(), 0
        for file in tqdm(base.shard_files(), desc="Saving shards", unit="shard"):
            changes: dict[str, Change] = {}
            notes = destination.notes_of(base, file)
            for index, recipe in recipes[file]:
                old, state = base[recipe.name], self.state_of(index)
                if change := change_of(recipe, old, self.config, state, merge, dtype):
                    if finer:
                        finer.check(recipe.name, change, notes)
                    changes[recipe.name] = change
                    dtypes |= {change.values.dtype} if change.needs_dtype else set()
                    growth += change.values.nbytes - old.nbytes
            if changes:
                shard = base.shard(file)
                tensors = {name: shard.raw(name) for name in shard.names}
                tensors |= {name: Raw.of(change.values) for name, change in changes.items()}
                notes |= {name: change.precision for name, change in changes.items()}
                metadata = shard.metadata | {destination.SAVED: json.dumps(notes)}
                write_shard(transaction.path(file), tensors, metadata)
            elif held is None:
                shutil.copyfile(base.path(file), transaction.path(file))
            base.release()
        if base.index and (growth or held is None):
            index_file = base.read_json(base.index)
            if isinstance((sizes := index_file.get("metadata") or {}).get("total_size"), int):
                sizes["total_size"] += growth
            transaction.write_json(base.index, index_file)
        return dtypes

    def _writable(self, index: int, block: StoredBlock, merge: bool) -> list[Recipe]:
        """Quantised tensors stay as they are, so they must hold the block's values already."""
        recipes, config = list(recipes_of(block, self.config)), self.config
        fixed = {weight: r.name for r in recipes if r.make is None for weight in r.weights}
        if not fixed:
            return recipes
        state = self.state_of(index)
        changed = entries_that_differ(block, config, state)
        changed += [name for name in config.adapted if merge and state[adapter_keys(name)[1]].any()]
        if config.format and not is_as_stored(block, config):
            changed += [weight.name for weight in config.weights() if weight.format]
        if name := next((fixed[weight] for weight in changed if weight in fixed), None):
            raise ValueError(
                f"{name} of {block.checkpoint.name} is quantised, and only floats are written: "
                "give the model's unquantised checkpoint, or keep adapters apart with merge=False"
            )
        return [recipe for recipe in recipes if not set(recipe.weights) & set(fixed)]

    def _options_to_restore(self, blocks: list[StoredBlock]) -> dict[str, Any]:
        """As JSON, those that loading this block by default would not give it."""
        config, options = self.config, model_config.other_options(blocks, self.config)
        for name, value in options.items():
            if not isinstance(value, int | float | str | tuple | None):
                raise ValueError(
                    f"the block has {name}={value!r}, unlike config.json of "
                    f"{self.source.name}, and adapters cannot record that: give as source a "
                    "copy of the model whose config.json describes the block"
                )
        if not all(is_as_stored(block, config) for block in blocks):
            in_pairs = isinstance(config.quantize, tuple)
            options["quantize"] = config.quantize if in_pairs else config.format or False
        dtypes = {
            name: getattr(config, name) for name in (*adapters.FLOAT_OPTIONS, "compute_dtype")
        }
        return options | {k: np.dtype(v).name for k, v in dtypes.items() if v is not None}

    def _adapters(self, index: int, options: dict[str, Any]) -> LayerAdapters:
        return adapters.of_block(self.config, self.state_of(index), options)

    def _adapters_in(self, files: Files, held: Checkpoint | None) -> adapters.Saved | None:
        """Those that the folder holds. Without a model beside them, they must name the source."""
        old = adapters.adapters_in(files, self.blocks[0], self.config)
        named = old and old.config.get("base_model_name_or_path")
        if held is None and named and named not in (self.source.name, self.source.location):
            raise FileExistsError(
                f"{files.name} holds adapters for {named}, and the source is {self.source.name}: "
                "choose another folder"
            )
        return old

    def _check_keeps_adapters(self, old: adapters.Saved | None) -> None:
        """The folder's adapters stand in for any of the source's, so they must lack no part."""
        if (theirs := adapters.adapters_in(self.source, self.blocks[0], self.config)) is None:
            return
        layers = {block.layer for block in self.blocks} | set(old.layers if old else ())
        if set(theirs.layers) - layers or set(theirs.rest()[1]) - set(old.rest()[1] if old else ()):
            raise FileExistsError(
                f"{self.source.name} has adapters that {self.transaction.folder} lacks: choose "
                "another folder, or give this one as source"
            )

    def _write_adapters(
        self,
        tuned: Mapping[int, LayerAdapters | None],
        old: adapters.Saved | None,
        beside: str | None,
    ) -> None:
        """They name the model that they lie `beside`, or else the source."""
        name, commit = (beside, None) if beside else (self.source.location, self.source.commit)
        base = {"base_model_name_or_path": name, "revision": commit}
        adapters.write_adapters(self.transaction, tuned, old, self.blocks[0], self.config, base)
