"""`--model-impl`: whether a model runs as one of our families, or as transformers' own.

This module imports no torch. What transformers' model is like can be found out only with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from kvplane.common.child import Child
from kvplane.common.errors import Problems, SettingsError, UserError
from kvplane.dataplane.models.blocks.cuts import Cuts
from kvplane.dataplane.models.config import ModelConfig, read_config, read_fields
from kvplane.dataplane.models.families.fields import Fields, UnsupportedError
from kvplane.dataplane.models.gguf.table import is_gguf
from kvplane.dataplane.models.quantisation.declared import within
from kvplane.dataplane.models.quantisation.side_files import side_file
from kvplane.dataplane.models.vision.choice import THROUGH_TRANSFORMERS, with_vision
from kvplane.dataplane.runner.options import ModelOptions


class UnfitError(Exception):
    """Why a model cannot run through transformers, as a clause about "it"."""


@dataclass(frozen=True, kw_only=True)
class ThroughTransformers:
    """The choice of transformers for a model."""

    given: Fields  # config.json, with the overrides
    generation: Fields
    not_ours: str  # why our families refuse it, if they were asked

    @property
    def name(self) -> str:
        named = self.given.get("architectures")
        if named and isinstance(named, list):
            return str(named[0])
        return f"This {self.given.get('model_type', 'untyped')} model"

    def config(self) -> "TransformersConfig":
        from kvplane.dataplane.models.transformers_backend.describing import describe

        with self.refusing():
            return describe(self)

    def config_from_child(self) -> "TransformersConfig":
        """For the front end, which has no torch."""
        child = Child(f"{__name__}:send_config", self)
        try:
            answer: TransformersConfig | UserError = child.connection.recv()
        except (EOFError, ConnectionError):
            crash = f"the process that examined it ended with status {child.stop()}"
            answer = UserError(self.refusal(crash))
        finally:
            child.kill()
        if isinstance(answer, UserError):
            raise answer
        return answer

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except UnfitError as error:
            raise UserError(self.refusal(str(error))) from error

    def refusal(self, reason: str) -> str:
        cure = "Leave out --model-impl if it is of one of kvplane's families, or choose another."
        otherwise = f"Nor can kvplane run it itself. {self.not_ours}" if self.not_ours else cure
        return f"{self.name} cannot run through transformers: {reason}. {otherwise}"


class TransformersConfig(ModelConfig, frozen=True, kw_only=True):
    """It has a layer for each call of attention. They give sizes, and are never built."""

    choice: ThroughTransformers
    parameters: Cuts
    why_shorter: str  # than the context that config.json gives, if it is
    why_no_images: str = THROUGH_TRANSFORMERS

    def distinct_tensors(self) -> Cuts:
        return self.parameters


def config_for(folder: Path, options: ModelOptions) -> ModelConfig:
    chosen = choose_implementation(folder, options)
    return chosen if isinstance(chosen, ModelConfig) else chosen.config()


def choose_implementation(folder: Path, options: ModelOptions) -> ModelConfig | ThroughTransformers:
    not_ours = ""
    if options.model_impl != "transformers":
        try:
            return with_vision(read_config(folder, options.hf_overrides), folder, options)
        except UnsupportedError as error:
            if options.model_impl != "auto":
                also = "Or leave out --model-impl, to try it through transformers."
                raise UnsupportedError(f"{error} {also}") from None
            not_ours = str(error)
    given, generation = read_fields(folder, options.hf_overrides)
    choice = ThroughTransformers(given=given, generation=generation, not_ours=not_ours)
    _require_plain(choice, folder, options)
    return choice


def _require_plain(choice: ThroughTransformers, folder: Path, options: ModelOptions) -> None:
    problems = Problems()
    if is_gguf(folder):
        problems.found.append(UserError(choice.refusal("it is a GGUF file")))
    elif not isinstance(choice.given.get("text_config") or {}, dict):
        problems.found.append(UserError(choice.refusal("its text_config is not an object")))
    elif within(choice.given) or side_file(folder):
        problems.found.append(UserError(choice.refusal("its weights are quantised")))
    for flag, given in (
        ("--tensor-parallel-size", options.tensor_parallel_size > 1),
        ("--quantization", options.quantization is not None),
        ("--kernels cuda", options.kernels == "cuda"),
    ):
        if given:
            refusal = f"{choice.name} runs through transformers, where {flag} is not supported."
            problems.found.append(SettingsError(f"{refusal} Leave the flag out."))
    problems.raise_any()


def send_config(parent: Connection, choice: ThroughTransformers) -> None:
    """In the child."""
    try:
        parent.send(choice.config())
    except UserError as error:
        parent.send(error)
