"""Loads a model that runs through transformers, and tries it before it may serve."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.implementation import TransformersConfig
from kvplane.dataplane.models.transformers_backend.architecture import Architecture
from kvplane.dataplane.models.transformers_backend.program import TransformersProgram, attends_for
from kvplane.dataplane.models.transformers_backend.survey import survey
from kvplane.dataplane.models.transformers_backend.trial import Trial
from kvplane.dataplane.models.weights.files import shard_names
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.interface import AttentionLayers, KernelError, Kernels, Program
from kvplane.kernels.operations import Attend
from kvplane.kernels.reference.backend import ReferenceKernels

log = logging.getLogger(__name__)


def load(
    folder: Path,
    config: TransformersConfig,
    options: ModelOptions,
    *,
    device: torch.device,
    dtype: torch.dtype,
    block_size: int,
) -> tuple[Kernels, Program]:
    choice = config.choice
    with choice.refusing():
        architecture = Architecture.of(choice.given)
        if options.load_format == "dummy":
            model = architecture.build(dtype, device)
        else:
            model = architecture.load(
                [folder / name for name in shard_names(folder)], dtype, device
            )
        found = survey(model, config.longest_context)  # again, now that the sinks have values
        attends = attends_for(found.calls, config.cache_map)
        kernels, attention = _choose_attention(options.kernels, device, attends)
        program = TransformersProgram(model, attention, config.vocab_size)
        Trial(
            program=program,
            survey=found,
            cache_map=config.cache_map,
            context=config.longest_context,
            block_size=block_size,
            dtype=dtype,
        ).run()
    log.warning(
        "%s runs through transformers, which is slower than kvplane's own families. Its packed "
        "and chunked requests agree with plain runs",
        choice.name,
    )
    if config.why_shorter:
        log.warning(
            "Its context is cut to %d tokens, %s", config.longest_context, config.why_shorter
        )
    return kernels, program


def _choose_attention(
    name: str, device: torch.device, attends: Sequence[Attend]
) -> tuple[Kernels, AttentionLayers]:
    if name == "cpu" and device.type != "cpu":
        raise SettingsError(f"--kernels cpu cannot run on --device {device}. Leave one out.")
    if name != "reference" and device.type == "cpu":
        try:
            kernels = CpuKernels()
            return kernels, kernels.prepare_attention(attends)
        except KernelError as error:
            problem = f"The cpu kernels cannot be used: {error}."
            if name != "auto":
                raise UserError(f"{problem} Leave out --kernels.") from error
            log.warning("%s Attention runs on the torch reference, which is much slower", problem)
    reference = ReferenceKernels(device)
    return reference, reference.prepare_attention(attends)
