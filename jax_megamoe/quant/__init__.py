"""Quantised arrays and the number formats they hold."""

from jax_megamoe.quant.convert import dequantize, quantize
from jax_megamoe.quant.foreign import as_qarray
from jax_megamoe.quant.qarray import QArray, is_quantized, require_whole_blocks
from jax_megamoe.quant.sharding import partition_specs

__all__ = [
    "QArray",
    "as_qarray",
    "dequantize",
    "is_quantized",
    "partition_specs",
    "quantize",
    "require_whole_blocks",
]
