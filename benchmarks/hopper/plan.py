"""What is measured: everything, what fits in the hardware script, or a rehearsal on the CPU."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.layers import ROUTINGS, LayerShape
from jax_megamoe.runtime import choice

MODELS = {
    # One rank's share of eight: an eighth of the experts, and tokens that all pick among them.
    "V4-Flash": LayerShape(hidden=4096, intermediate=2048, num_experts=32, top_k=6),
    "V4-Pro": LayerShape(hidden=7168, intermediate=3072, num_experts=48, top_k=6),
    "V3": LayerShape(hidden=7168, intermediate=2048, num_experts=32, top_k=8),
    # The whole layer.
    "Qwen3-30B": LayerShape(hidden=2048, intermediate=768, num_experts=128, top_k=8),
    # For rehearsals.
    "tiny": LayerShape(hidden=128, intermediate=128, num_experts=4, top_k=2),
}


class ExpertFormat(NamedTuple):
    """`stored` is a name that `MoE(quantize=)` takes, or a layout of bfloat16 weights."""

    stored: str
    compute_dtype: str


EXPERT_FORMATS = {
    "FP8": ExpertFormat("fp8", "float8_e4m3fn"),
    "bf16": ExpertFormat("out_in", "bfloat16"),
    "MXFP4 by e4m3": ExpertFormat("mxfp4", "float8_e4m3fn"),
    "MXFP4 by bf16": ExpertFormat("mxfp4", "bfloat16"),
    "int4 by bf16": ExpertFormat("int4", "bfloat16"),
    "NVFP4 by bf16": ExpertFormat("nvfp4", "bfloat16"),
    "int4, zero points for 128, by bf16": ExpertFormat("int4_1x128_bf16_zp", "bfloat16"),
    "int4, zero points for 32, by bf16": ExpertFormat("int4_1x32_bf16_zp", "bfloat16"),
    "bf16, in_out": ExpertFormat("in_out", "bfloat16"),
    "FP8 by bf16": ExpertFormat("fp8", "bfloat16"),
    "int8 by bf16": ExpertFormat("int8", "bfloat16"),
}


class Gemm(NamedTuple):
    format: str  # "block FP8" or "bf16"
    m: int
    n: int
    k: int


class Grid(NamedTuple):
    """Every model at every number of tokens with every routing."""

    models: Sequence[str]
    tokens: Sequence[int]
    routings: Sequence[str] = ("uniform",)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shapes of every part.

    Attributes:
        alone, beside_peers: Where the layer is timed by itself, and where beside its peers.
        formats: Where it is timed in each format, with each of that format's variants.
        training: Where the grouped products and a training step are timed.
        exchanges: Where the exchanges are timed. The tokens are each rank's, and a training step
            takes the last number.
        variants, schedules: Where its variants are swept, and where its band and lead.
        settings: The values of `band`, `lead` and `window` to try.
        ragged_dot_tokens: Above this, `lax.ragged_dot` is reported as left out.
        rotated_bytes: Copies of a GEMM's weights fill this much, several times the L2.
        copy_bytes, matmul_side: Sizes at which the machine's own limits are measured.
    """

    implementation: str
    alone: Grid
    beside_peers: Grid
    formats: Grid
    training: Grid
    exchanges: Grid
    variants: Grid
    schedules: Grid
    gemms: Sequence[Gemm]
    settings: Mapping[str, Sequence[int]]
    ragged_dot_tokens: int = 1 << 30
    rotated_bytes: int = 200 << 20
    copy_bytes: int = 2 << 30
    matmul_side: int = 8192

    def require_machine(self) -> None:
        """Exits before gigabytes of weights are made for nothing."""
        if reason := choice.why_not_here(self.implementation, choice.default_platform()):
            raise SystemExit(f'this part needs implementation="{self.implementation}": {reason}')


_REAL_MODELS = ("V4-Flash", "V4-Pro", "V3", "Qwen3-30B")
_EVERYTHING = Grid(_REAL_MODELS, (1, 8, 32, 128, 512, 2048, 8192), ROUTINGS)

FULL = Plan(
    implementation="cuda",
    alone=_EVERYTHING,
    beside_peers=_EVERYTHING,
    formats=Grid(_REAL_MODELS, _EVERYTHING.tokens),
    training=Grid(_REAL_MODELS, (512, 4096, 16384)),
    exchanges=Grid(("Qwen3-30B", "V3"), (8, 128, 4096), ROUTINGS),
    variants=Grid(_REAL_MODELS, (8, 128, 256, 512, 1024, 2048, 8192), ROUTINGS),
    schedules=Grid(_REAL_MODELS, (8, 128, 1024, 8192)),
    gemms=(
        Gemm("block FP8", 4096, 7168, 16384),
        Gemm("block FP8", 4096, 4096, 4096),
        Gemm("block FP8", 4096, 2048, 7168),
        Gemm("block FP8", 4096, 65536, 1536),
        Gemm("bf16", 8192, 8192, 8192),
    ),
    settings={"band": (1, 2, 4, 16, 32), "lead": (0, 1, 2, 4, 8), "window": (3, 1024)},
)

SHORT = dataclasses.replace(
    FULL,
    alone=Grid(_REAL_MODELS, (1, 8, 128, 1024, 8192), ROUTINGS),
    beside_peers=Grid(("V4-Flash", "V4-Pro", "Qwen3-30B", "V3"), (32, 8192)),
    formats=Grid(("V4-Pro",), (8, 128, 8192)),
    training=Grid(("Qwen3-30B", "V3"), (8192,)),
    exchanges=Grid(("Qwen3-30B",), (8, 4096), ROUTINGS),
    variants=Grid(("V4-Pro", "Qwen3-30B"), (8, 256, 512, 2048, 8192)),
    schedules=Grid(("V4-Pro",), (128, 8192)),
    ragged_dot_tokens=1024,
)

_TINY = Grid(("tiny",), (20,))

REHEARSAL = Plan(
    implementation="interpret",
    alone=Grid(("tiny",), (1,), ("skewed",)),
    beside_peers=_TINY,
    formats=_TINY,
    training=_TINY,
    exchanges=Grid(("tiny",), (20,), ("skewed",)),
    variants=_TINY,
    schedules=_TINY,
    gemms=(Gemm("block FP8", 32, 256, 512), Gemm("bf16", 32, 128, 128)),
    settings={"band": (2,), "lead": (0,), "window": (1,)},
    rotated_bytes=1 << 18,
    copy_bytes=1 << 20,
    matmul_side=128,
)
