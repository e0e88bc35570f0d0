"""Tiny checkpoints that compressed-tensors quantises, packs and decodes itself."""

import re

import pytest

from support import tiny_models as tiny

torch = tiny.torch
compressors = pytest.importorskip("compressed_tensors.compressors")
convert = pytest.importorskip("compressed_tensors.entrypoints.convert")
quantization = pytest.importorskip("compressed_tensors.quantization")


def preset(name, targets=("Linear",)):
    return quantization.preset_name_to_scheme(name, list(targets))


def scheme(targets=("Linear",), **weights):
    arguments = quantization.QuantizationArgs(**weights)
    return quantization.QuantizationScheme(targets=list(targets), weights=arguments)


def compress(folder, *schemes, ignore=()):
    """Quantises layer 1 of a saved model. Returns the weights as the library decodes them."""
    tensors, model = tiny.read_tensors(folder), torch.nn.Module()
    for name in [n for n in tensors if re.search(r"layers\.1\..*(experts.*|o_proj)\.weight$", n)]:
        _add_linear(model, name.removesuffix(".weight"), tensors.pop(name))
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    tiny.write_tensors(folder, tensors | model.state_dict())
    linears = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    return {f"{name}.weight": _decoded(module) for name, module in linears.items()}


def restack(folder, to, **options):
    packer = convert.MoEExpertPacker.from_pretrained(folder, **options)
    convert.convert_checkpoint(folder, to, packer, max_workers=1, device="cpu")


def _add_linear(model, name, weight):
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(model, parent):
            model.add_module(parent, torch.nn.Module())
        model = getattr(model, parent)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16)
    # Rows differ in size, so that a scale in the wrong place shows.
    linear.requires_grad_(False).weight.copy_(weight * torch.linspace(0.3, 2, len(weight))[:, None])
    model.add_module(last, linear)


def _calibrate(module):
    """Each block's range, as llm-compressor's observer finds it."""
    arguments, weight = module.quantization_scheme.weights, module.weight
    rows, columns = weight.shape
    by_strategy = {"tensor": (rows, columns), "channel": (1, columns)}
    block = by_strategy.get(arguments.strategy) or arguments.block_structure
    pool = torch.nn.MaxPool2d(tuple(block or (1, arguments.group_size)), ceil_mode=True)
    least, largest = -pool(-weight[None])[0], pool(weight[None])[0]
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = quantization.utils.generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.copy_(outer)
    scale, zero_point = quantization.utils.calculate_qparams(least, largest, arguments, outer)
    module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero_point.reshape(module.weight_zero_point.shape))


def _decoded(module):
    if (scheme := getattr(module, "quantization_scheme", None)) is None:
        return module.weight.float()
    state = {
        name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        for name, tensor in module.state_dict().items()
    }
    compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(state, scheme)["weight"].float()
