"""What a checkpoint's configuration says about how one of its matrices is quantised."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_megamoe.checkpoints.checkpoint import Checkpoint
from jax_megamoe.checkpoints.matrix import Block

Section = Mapping[str, Any]

_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt")
_CONFIG_KEYS = ("quantization_config", "compression_config")
# Older exporters leave config.json alone. Each file implies a method, unless it names its own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
_SIDE_FILES |= {"quant_config.json": "awq"}

_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense"),
)
_MODELOPT_FLOATS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8"),
    *("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
    "NVFP4_AWQ",
)
_MODELOPT_INTEGERS = {"W8A16": 8, "W8A8_SQ_PER_CHANNEL": 8, "W4A16_AWQ": 4, "W4A8_AWQ": 4}

# A target names a module as transformers does, and a tensor may have its publisher's name.
_RENAMINGS = (
    (r"\.(block_sparse_moe|ffn)\.", ".mlp."),
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.w2$", ".down_proj"),
    (r"\.experts\.(?=\D)", ".experts.0."),
    (r"\.gate_up_proj$", ".gate_proj"),
    (r"^(?=layers\.)", "model."),
)
_OUTSIDE_THE_BLOCK = re.compile(r"att(n|ention)|[qkvo]_proj|lm_head|embed", re.IGNORECASE)


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's matrices are stored, as far as their tensors cannot tell.

    Attributes:
        block: the extent of one scale, if it is declared.
        integer_bits: 4 or 8, or None for float codes.
        symmetric: there are no zero points.
        packs_outputs: two 4-bit codes in a byte are of neighbouring rows, not columns.
        refusal: why such matrices cannot be read.
        targets: the modules that it is for: names, "re:" patterns or classes.
    """

    block: Block | None = None
    integer_bits: int | None = None
    symmetric: bool = True
    packs_outputs: bool = False
    refusal: str | None = None
    targets: frozenset[str] = frozenset({"Linear"})

    @functools.cached_property
    def patterns(self) -> list[str]:
        return [target[3:] for target in self.targets if target.startswith("re:")]

    @functools.cached_property
    def is_for_a_class(self) -> bool:
        return any(re.fullmatch(r"\w*(Linear|Expert)\w*", target) for target in self.targets)

    def closeness(self, names: Sequence[str]) -> int:
        """3 if it names a module, 2 if a pattern does, 1 if it is for its class, and else 0."""
        if any(parent in self.targets for name in names for parent in _with_parents(name)):
            return 3
        if any(re.match(pattern, name) for pattern in self.patterns for name in names):
            return 2
        return int(self.is_for_a_class)


class Declarations:
    """All that a checkpoint declares. A method that cannot be read is refused at once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._source = checkpoint, f"config.json of {checkpoint.name}"
        configs = checkpoint.config, checkpoint.config.get("text_config") or {}
        found = (config.get(key) for config in configs for key in _CONFIG_KEYS)
        self._section: Section = next(filter(None, found), {})
        if isinstance(mlx := checkpoint.config.get("quantization"), Mapping) and "bits" in mlx:
            self._section = {"quant_method": "mlx"}
        self._in_config = list(_choices(self._section, self._source))

    @property
    def is_uncompressed(self) -> bool:
        """compressed-tensors may keep the float weights, beside scales that it has calibrated."""
        section = self._section
        return section.get("quant_method") == "compressed-tensors" and (
            section.get("format") == "dense"
            or section.get("quantization_status") in ("initialized", "calibration", "frozen")
        )

    def schemes_for(self, stem: str) -> list[Scheme]:
        """Those that a quantised matrix may be in. Raises for one that cannot be read."""
        names, schemes = _spellings(stem), []
        for choices in self._in_config + self._in_side_files:
            closeness = [scheme.closeness(names) for scheme in choices]
            best = [s for s, c in zip(choices, closeness, strict=True) if c == max(closeness)]
            if not any(closeness):  # its tensors will tell which, if there is one that fits
                best = [scheme for scheme in best if not scheme.refusal] or best
            if refusal := next((scheme.refusal for scheme in best if scheme.refusal), None):
                raise ValueError(refusal)
            schemes += best
        return schemes

    def check_no_rotation(self, stem: str) -> None:
        """Raises if the model may rotate this matrix's input or result at run time."""
        groups = (self._section.get("transform_config") or {}).get("config_groups") or {}
        for name, group in groups.items():
            for step in group.get("apply", ()):
                targets = step.get("targets") or ["Linear"]
                targets = frozenset([targets] if isinstance(targets, str) else targets)
                elsewhere = all(map(_OUTSIDE_THE_BLOCK.search, targets))
                applies = not elsewhere or Scheme(targets=targets).closeness(_spellings(stem))
                if applies and step.get("location") in ("input", "output"):
                    raise ValueError(
                        f"{self._source} has the transform {name!r}, which rotates activations at "
                        "run time; only transforms that are folded into the weights are supported"
                    )

    @functools.cached_property
    def _in_side_files(self) -> list[list[Scheme]]:
        for filename, method in _SIDE_FILES.items():
            # ModelOpt may requantise the experts of a checkpoint that has a method already.
            counts = method == "modelopt" or not self._section
            if counts and self._checkpoint.has_file(filename):
                content = self._checkpoint.read_json(filename)
                section = {"quant_method": method, **content.get("quantization", content)}
                return list(_choices(section, f"{filename} of {self._checkpoint.name}"))
        return []


def _choices(section: Section, source: str) -> Iterator[list[Scheme]]:
    """Lists of schemes, in each of which the closest targets win. One export may hold another."""
    if not isinstance(section, Mapping):
        raise ValueError(f"{source} should describe its quantisation in an object; got {section!r}")
    method = section.get("quant_method")
    if method is None and (section.get("load_in_4bit") or section.get("load_in_8bit")):
        method = "bitsandbytes"
    if method not in (None, *_METHODS) and not str(method).startswith("modelopt_"):
        raise ValueError(
            f"{source} has quant_method {method!r}; the supported ones are {', '.join(_METHODS)}"
        )
    if method == "compressed-tensors":
        if (sparse := (section.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"{source} has the sparse format {sparse!r}, which is not supported")
        groups = (section.get("config_groups") or {}).items()
        if groups:
            yield [_compressed(name, group, section, source) for name, group in groups]
        return
    if block := section.get("weight_block_size"):
        yield [Scheme(_block(block, source))]
    if layers := section.get("quantized_layers"):
        modules: dict[Scheme, set[str]] = {}
        for name, entry in layers.items():
            modules.setdefault(_modelopt(entry.get("quant_algo"), entry, source), set()).add(name)
        yield [replace(scheme, targets=frozenset(names)) for scheme, names in modules.items()]
    elif algorithm := section.get("moe_quant_algo") or section.get("quant_algo"):
        yield [_modelopt(algorithm, section, source)]


def _compressed(name: str, group: Any, section: Section, source: str) -> Scheme:
    if isinstance(group, list):  # a preset's name, with its targets
        group = {"targets": group, "weights": _preset(name)}
    weights = group.get("weights") or {}
    kind, bits = weights.get("type", "float"), weights.get("num_bits", 8)
    stored_as = group.get("format") or section.get("format") or "dense"
    refusal = None
    if stored_as not in _COMPRESSED_FORMATS or kind not in ("float", "int") or bits not in (4, 8):
        refusal = (
            f"{source} has compressed-tensors weights of type {kind!r}, with {bits} bits, in "
            f"format {stored_as!r}; FP8, MXFP8, MXFP4, NVFP4, int4 and int8 are supported"
        )
    block = None
    if structure := weights.get("block_structure"):
        block = _block(structure.split("x") if isinstance(structure, str) else structure, source)
    elif (weights.get("group_size") or 0) > 0:
        block = (1, weights["group_size"])
    targets = frozenset(group.get("targets") or ["Linear"])
    symmetric = weights.get("symmetric", True)
    return Scheme(block, bits if kind == "int" else None, symmetric, False, refusal, targets)


def _preset(name: str) -> Section:
    if name.startswith(("FP8", "MXFP", "NVFP4")):
        return {"type": "float"}
    if integer := re.fullmatch(r"W(\d)A(?:\d+|FP8)(_ASYM)?|INT8", name):
        bits = int(integer[1] or 8)
        group_size = None if name in ("INT8", "W8A8") else 128
        return {
            "type": "int",
            "num_bits": bits,
            "group_size": group_size,
            "symmetric": not integer[2],
        }
    return {"type": name}


def _modelopt(algorithm: Any, entry: Section, source: str) -> Scheme:
    algorithm, size = str(algorithm).upper(), entry.get("group_size")
    bits = _MODELOPT_INTEGERS.get(algorithm)
    if (not bits and algorithm not in _MODELOPT_FLOATS) or entry.get("has_zero_point"):
        return Scheme(
            refusal=f"{source} has quant_algo {algorithm!r}; the supported ones, without zero "
            f"points, are {', '.join((*_MODELOPT_FLOATS, *_MODELOPT_INTEGERS))}"
        )
    in_squares = algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES")
    block = (size if in_squares else 1, size) if size else None
    return Scheme(block, bits, packs_outputs=bits == 4)


def _block(extents: Any, source: str) -> Block:
    try:
        rows, columns = map(int, extents)
    except (TypeError, ValueError):
        rows = columns = 0
    if min(rows, columns) < 1:
        raise ValueError(f"{source} has the scale block {extents!r}; it needs two positive sizes")
    return rows, columns


def _spellings(stem: str) -> list[str]:
    names = [stem]
    for pattern, replacement in _RENAMINGS:
        if (renamed := re.sub(pattern, replacement, names[-1])) != names[-1]:
            names.append(renamed)
    return names


def _with_parents(name: str) -> list[str]:
    return [name, *(name[: dot.start()] for dot in re.finditer(r"\.", name))]
