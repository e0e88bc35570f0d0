"""`Experts`: the weights of a mixture-of-experts layer."""

import dataclasses
from typing import Any

import jax

from jax_megamoe.quant import Format, as_qarray, dequantize, format_named, is_quantized, quantize_as
from jax_megamoe.quant.formats import family_of

MATRICES = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")
LAYOUTS = ("out_in", "in_out")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """The weights of E MLPs, of hidden width H and intermediate width I. A pytree.

    The matrices are all float arrays, or all `QArray`s. Every field may lead with a further axis of
    layers, for `mega_moe(..., layer=)`.

    Attributes:
        gate: `[E, I, H]`. With `None`, an expert is `down(activation(up(x)))`.
        up: `[E, I, H]`.
        down: `[E, H, I]`.
        gate_bias: `[E, I]`, optional.
        up_bias: `[E, I]`, optional.
        down_bias: `[E, H]`, optional.
        layout: "out_in" is the above, as checkpoints have it. "in_out" is JAX's usual `[E, H, I]`
            for gate and up, and `[E, I, H]` for down.

    Example:
        >>> gate, down = jnp.ones((8, 256, 512)), jnp.ones((8, 512, 256))
        >>> Experts(gate, gate, down).quantize().gate.scale.shape
        (8, 2, 4)
    """

    gate: Any
    up: Any
    down: Any
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None
    layout: str = dataclasses.field(default="out_in", kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f'layout must be "out_in" or "in_out", got {self.layout!r}')

    def quantize(self, format: str = "fp8") -> "Experts":
        """These experts in the layout "out_in", with matrices in `format`. Biases are kept.

        The result is a constant, so differentiating through this method is an error. To train
        float experts in a low precision, pass them to `mega_moe` with `compute_dtype`.

        Args:
            format: "fp8", "mxfp4", "int4", "int8", "mxfp8", "nvfp4", or one that is spelled out,
                such as "int4_1x128_bf16". A matrix that already has this format is kept, and one
                in another format is rounded again.
        """
        wanted = format_named(format)

        def convert(matrix: Any) -> Any:
            if (q := as_qarray(matrix)) is not None:
                if self.layout == "out_in" and wanted.name in (Format.of(q).name, family_of(q)):
                    return matrix
                matrix = dequantize(q)
            return quantize_as(matrix.mT if self.layout == "in_out" else matrix, wanted)

        matrices = {name: convert(matrix) for name, matrix in matrices_of(self).items()}
        return dataclasses.replace(self, **matrices, layout="out_in")

    @property
    def is_quantized(self) -> bool:
        """Whether the matrices are `QArray`s."""
        return is_quantized(self.up)

    @property
    def num_experts(self) -> int:
        return self.up.shape[-3]

    @property
    def intermediate(self) -> int:
        return self.up.shape[-2 if self.layout == "out_in" else -1]

    @property
    def hidden(self) -> int:
        return self.up.shape[-1 if self.layout == "out_in" else -2]


def is_stacked(experts: Experts) -> bool:
    return experts.up.ndim == 4


def matrices_of(experts: Experts) -> dict[str, Any]:
    names = MATRICES[1:] if experts.gate is None else MATRICES
    return {name: getattr(experts, name) for name in names}
