"""The start-up check of models with quantised weights, recurrent state or shared pages."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.implementation import config_for
from kvplane.dataplane.models.weights.shard import split
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.self_check import check_cpu
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.formats import Q4_0, Q4_K, Q6_K, Q8_0
from kvplane.kernels.interface import KernelError
from kvplane.kernels.layout import NO_CHECKPOINT
from kvplane.kernels.operations import Attend, EmbedImages, Rotations
from kvplane.kernels.weights import format_of
from support.formats import FORMATS
from support.tiny_model import build_tiny_llama

LATE_VALUES = "model.layers.2.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return read_config(build_tiny_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=4))


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels()


def quantised(config, format, exceptions=()):
    [whole] = split(config, 1)
    formats = {name: format for name, cut in whole.cuts.items() if len(cut.shape) == 2}
    return msgspec.structs.replace(config, formats=formats | dict(exceptions))


def test_the_miniature_has_the_first_layer_with_each_format(plain):
    miniature = quantised(plain, Q4_K, {LATE_VALUES: Q6_K, "lm_head.weight": Q8_0}).miniature(10)
    assert len(miniature.layers) == 2
    assert len(miniature.formats) == 2 + 2 * 7
    assert {name: format for name, format in miniature.formats.items() if format != Q4_K} == {
        "model.layers.1.self_attn.v_proj.weight": Q6_K,
        "lm_head.weight": Q8_0,
    }


@pytest.mark.parametrize("name", ["Q4_K", "NVFP4", "FP8 by block", "AWQ"])
def test_right_kernels_pass(plain, kernels, name):
    assert check_cpu(kernels, quantised(plain, FORMATS[name]), torch.bfloat16, 16) is None


@pytest.mark.parametrize("name", ["Q6_K", "FP8 by row"])
def test_a_fault_in_a_format_of_one_late_layer_is_caught(plain, kernels, monkeypatch, name):
    pack = kernels.pack

    def pack_wrongly(weight, *arguments, **options):
        if format_of(weight) == FORMATS[name]:
            moved = weight.planes["codes"].roll(1, dims=1)
            weight = replace(weight, planes={**weight.planes, "codes": moved})
        return pack(weight, *arguments, **options)

    config = quantised(plain, Q4_0, {LATE_VALUES: FORMATS[name]})
    check_cpu(kernels, config, torch.float16, 16)
    monkeypatch.setattr(kernels, "pack", pack_wrongly)
    with pytest.raises(KernelError, match="differ from the reference's"):
        check_cpu(kernels, config, torch.float16, 16)


@pytest.mark.parametrize("family", ["qwen3.5", "granite hybrid", "gemma4"])
def test_rounding_raises_no_alarm_in_newer_families(family_model, kernels, family):
    config = read_config(family_model(family))
    assert check_cpu(kernels, config, torch.float16, 16) is None
    assert check_cpu(kernels, config.with_fp8_kv(), torch.bfloat16, 16) is None


@pytest.mark.parametrize(
    "misplace",
    [lambda marks: np.full_like(marks, NO_CHECKPOINT), lambda marks: np.roll(marks, 1)],
    ids=["left out", "a token late"],
)
def test_a_wrong_checkpoint_is_caught(family_model, kernels, monkeypatch, misplace):
    prepare = kernels.prepare

    def prepare_wrongly(operations):
        run = prepare(operations)
        return lambda step, cache: run(replace(step, checkpoints=misplace(step.checkpoints)), cache)

    monkeypatch.setattr(kernels, "prepare", prepare_wrongly)
    with pytest.raises(KernelError, match="recurrent memories differ"):
        check_cpu(kernels, read_config(family_model("qwen3.5")), torch.float16, 16)


def test_layers_that_overlap_in_their_page_are_caught(family_model, kernels, monkeypatch):
    prepare = kernels.prepare

    def prepare_wrongly(operations):
        return prepare([replace(o, page_column=0) if type(o) is Attend else o for o in operations])

    config = read_config(family_model("gemma4 moe with vision"))
    check_cpu(kernels, config, torch.bfloat16, 16)
    monkeypatch.setattr(kernels, "prepare", prepare_wrongly)
    with pytest.raises(KernelError, match="differ from the reference's"):
        check_cpu(kernels, config, torch.bfloat16, 16)


@pytest.mark.parametrize(
    ("family", "kind", "fault"),
    [
        ("gemma3", Attend, {"bidirectional": False}),
        ("qwen3.5", Rotations, {"axes": ()}),
        ("gemma3", EmbedImages, {"scale": 2.0}),
    ],
)
def test_a_fault_in_the_tokens_of_images_is_caught(
    seeing_model, kernels, monkeypatch, family, kind, fault
):
    prepare = kernels.prepare

    def prepare_wrongly(operations):
        return prepare([replace(op, **fault) if type(op) is kind else op for op in operations])

    config = config_for(seeing_model(family), ModelOptions())
    check_cpu(kernels, config, torch.float32, 16)
    monkeypatch.setattr(kernels, "prepare", prepare_wrongly)
    with pytest.raises(KernelError, match="differ from the reference's"):
        check_cpu(kernels, config, torch.float32, 16)
