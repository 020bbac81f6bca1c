"""Quantised checkpoints, each with the weights that another library dequantises from it.

compressed-tensors writes its own formats, and transformers those of `fp8`. AWQ's words are random,
and compressed-tensors reads them. GPTQ and ModelOpt hold compressed-tensors' words under other
names, transposed for GPTQ.
"""

import copy
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    fake_quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


@dataclass
class Written:
    tensors: dict
    quantisation: dict
    dequantised: dict  # by the weight's name
    file: str = "config.json"  # that describes the quantisation
    fields: dict = field(default_factory=dict)  # of config.json

    def save(self, model, folder):
        config = model.config.to_dict() | self.fields
        if self.file == "config.json":
            config["quantization_config"] = self.quantisation
        else:
            (folder / self.file).write_text(json.dumps(self.quantisation))
        (folder / "config.json").write_text(json.dumps(config))
        copies = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(copies, folder / "model.safetensors")
        return folder


def group(*targets, activations=None, **weights):
    return {"targets": targets or ["Linear"], "weights": weights, "input_activations": activations}


def compressed(model, *groups, ignore=("lm_head",), scale_dtype=torch.float32, **fields):
    model = copy.deepcopy(model)
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore), **fields)
    apply_quantization_config(model, config, show_progress=False)
    dequantised = {
        f"{name}.weight": _calibrate(module, scheme.weights, scale_dtype)
        for name, module in model.named_modules()
        if (scheme := getattr(module, "quantization_scheme", None)) and scheme.weights
    }
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {
        name: tensor.to(scale_dtype) if name.endswith("_scale") and tensor.itemsize > 1 else tensor
        for name, tensor in model.state_dict().items()
    }
    return Written(tensors, compressor.quantization_config.model_dump(mode="json"), dequantised)


def _calibrate(module, arguments, scale_dtype):
    """Set the module's scales from its weights' range, and return what they then round to."""
    weight = module.weight.data
    sizes = {"tensor": weight.shape, "block": arguments.block_structure}
    rows, columns = sizes.get(arguments.strategy, (1, arguments.group_size or weight.shape[1]))
    padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.view(len(padded) // rows, rows, -1, columns)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ranges, arguments, global_scale)
    scale = scale.to(scale_dtype).float().view(module.weight_scale.shape)
    zero = zero.view(scale.shape)
    module.weight_scale.data = scale
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero
    return fake_quantize(weight, scale, zero, arguments, global_scale=global_scale)


def renamed(written, quantisation, file="config.json", **changes):
    """`changes` maps the last part of a name to None, or to its new name and a function."""
    tensors = {}
    for name, tensor in written.tensors.items():
        module, _, part = name.rpartition(".")
        if part not in changes:
            tensors[name] = tensor
        elif changes[part]:
            new_part, change = changes[part]
            tensors[f"{module}.{new_part}"] = change(tensor)
    return Written(tensors, quantisation, written.dequantised, file)


def gptq(written, file="config.json", **fields):
    """From a checkpoint of compressed-tensors, with the same settings."""
    bits = fields["bits"]

    def qzeros(words):
        if "checkpoint_format" in fields:
            return words.T
        if "meta" in fields:
            return words.T - {4: 0x11111111, 8: 0x01010101}[bits]
        return sum(((words.T >> at) - 1 & 2**bits - 1) << at for at in range(0, 32, bits))

    result = renamed(
        written,
        fields | ({"quant_method": "gptq"} if file == "config.json" else {}),
        file,
        weight_packed=("qweight", torch.t),
        weight_scale=("scales", torch.t),
        weight_zero_point=("qzeros", qzeros),
        weight_shape=None,
    )
    for name, weight in written.dequantised.items():
        module = name.removesuffix(".weight")
        groups = len(result.tensors[f"{module}.scales"])
        inputs = weight.shape[1]
        result.tensors[f"{module}.g_idx"] = torch.arange(inputs).int() // (inputs // groups)
        words = len(weight) * len(result.tensors[f"{module}.qweight"]) // inputs
        middle = 0x77777777 if words * 8 == len(weight) else 0x7F7F7F7F
        result.tensors.setdefault(f"{module}.qzeros", torch.full((groups, words), middle).int())
    return result


def awq(model, group_size, modules_to_not_convert=(), lm_head=False):
    generator = torch.Generator().manual_seed(0)

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=generator).int()

    converter = AutoAWQConverter(group_size=group_size, ignore=())
    scheme = QuantizationScheme(**group(num_bits=4, group_size=group_size, symmetric=False))
    tensors = model.state_dict()
    dequantised = {}
    for name in _projections(model, modules_to_not_convert) + ["lm_head.weight"] * lm_head:
        outputs, inputs = tensors.pop(name).shape
        scales = (0.5 + torch.rand(inputs // group_size, outputs, generator=generator)) / 64
        packed = {
            f"{name[:-7]}.qweight": words(inputs, outputs // 8),
            f"{name[:-7]}.qzeros": words(inputs // group_size, outputs // 8),
            f"{name[:-7]}.scales": scales.half(),
        }
        tensors |= packed
        parts = {key.rpartition(".")[2]: part for key, part in converter.process(packed).items()}
        parts["weight_scale"] = parts["weight_scale"].float()
        dequantised[name] = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    quantisation = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "GEMM",
        "lm_head": lm_head,
        "modules_to_not_convert": list(modules_to_not_convert) or None,
    }
    return Written(tensors, quantisation, dequantised)


def fp8(model, weight_block_size=None, scale_fmt="float", ignored_layers=()):
    quantisation = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": weight_block_size,
        "scale_fmt": scale_fmt,
        "ignored_layers": list(ignored_layers),
    }
    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(**quantisation))
    tensors = model.state_dict()
    dequantised = {}
    for name in _projections(model, ignored_layers):
        tensors |= Fp8Quantize(quantiser).convert({name: tensors[name]})
        parts = {"weight": tensors[name], "weight_scale_inv": tensors[f"{name}_scale_inv"]}
        dequantised[name] = Fp8Dequantize(quantiser).convert(parts)["weight"].float()
    return Written(tensors, quantisation, dequantised)


def _projections(model, ignored):
    names = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    skipped = "lm_head", *ignored
    return [f"{name}.weight" for name in names if not any(f".{s}." in f".{name}." for s in skipped)]
