"""Finds transformers' own class for a config, and builds it. No code of the model's is run.

transformers is given the config's fields and the tensors, but never the folder, so it cannot
follow anything there to a pickle, an adapter or a script.
"""

import copy
import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)
from transformers.utils import logging as their_logging

from kvplane.common.errors import UserError
from kvplane.dataplane.models.families.fields import Fields
from kvplane.dataplane.models.implementation import UnfitError
from kvplane.dataplane.models.transformers_backend import hook
from kvplane.dataplane.models.transformers_backend.hook import blaming_model

log = logging.getLogger(__name__)

_CHOOSING_CODE = ("_implementation", "_implementation_internal", "auto_map", "fusion_config")
"""How the names end of a config's fields that could name code on the hub."""


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any

    @classmethod
    def of(cls, given: Fields) -> "Architecture":
        model_type = given.get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            unknown = (
                f"its model_type {model_type} is not in transformers {transformers.__version__}"
            )
            if "auto_map" in given:
                unknown += ", and kvplane runs no code from a model's repository"
            raise UnfitError(unknown)
        _require_causal(CONFIG_MAPPING[model_type], given.get("architectures"))
        with _quietly(), blaming_model("to read config.json"), TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(_harmless(given)))
            config = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise UnfitError("it has an encoder and a decoder")
        model_class = _classes(type(config))[0]
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        return cls(model_class=model_class, config=config)

    def build(self, dtype: torch.dtype, device: torch.device) -> Any:
        """With random weights, or on the meta device with none."""
        with _quietly(), blaming_model("to be built"), device:
            model = self.model_class._from_config(
                copy.deepcopy(self.config), dtype=dtype, attn_implementation=hook.NAME
            )
        return model.eval()

    def load(self, files: Collection[Path], dtype: torch.dtype, device: torch.device) -> Any:
        """`files` are safetensors, which are mapped and not read whole."""
        tensors = {name: tensor for path in files for name, tensor in load_file(path).items()}
        with _quietly(), blaming_model("to load its weights"):
            model, report = self.model_class.from_pretrained(
                None,
                config=self.config,
                state_dict=tensors,
                dtype=dtype,
                attn_implementation=hook.NAME,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that the report names them
                output_loading_info=True,
            )
        _judge(report, next(iter(files)).parent)
        for parameter in model.parameters():  # A mapped file would count as free memory.
            parameter.data = parameter.data.to(device, copy=True)
        return model.to(device)


def _classes(config_class: Any) -> list[Any]:
    """That generate text. The first is the one without a vision tower, if there is such a one."""
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return [mapping[config_class] for mapping in mappings if config_class in mapping]


def _require_causal(config_class: Any, named: object) -> None:
    """A classifier has the same model_type, and so may a model that brings code of its own."""
    names = [each.__name__ for each in _classes(config_class)]
    if not names:
        raise UnfitError("it is not a causal language model")
    # transformers runs some types with the class of another, as InternLM3 with Llama's.
    own = config_class.__name__.removesuffix("Config") + "ForCausalLM"
    if named and not (isinstance(named, list) and any(name in named for name in (*names, own))):
        raise UnfitError(f"its model_type is that of {names[0]}, which is another architecture")


def _harmless(fields: Fields) -> Fields:
    return {
        name: _harmless(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.endswith(_CHOOSING_CODE)
    }


def _judge(report: dict[str, Any], folder: Path) -> None:
    """transformers makes up the weights that it does not find."""
    cure = "Check that config.json belongs to these weights, and --hf-overrides."
    if missing := report["missing_keys"]:
        raise UserError(f"The weights in {folder} lack {_some(missing)}. {cure}")
    if mismatched := report["mismatched_keys"]:
        name, stored, expected = min(mismatched)
        raise UserError(
            f"{name} in {folder} has the shape {tuple(stored)}, but the config makes it "
            f"{tuple(expected)}. {cure}"
        )
    if unused := report["unexpected_keys"]:
        log.warning("The model has no use for %s, in %s", _some(unused), folder)


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


@contextmanager
def _quietly() -> Iterator[None]:
    """Its bars and tables would break up the log, and advise on calls that users do not make."""
    verbosity = their_logging.get_verbosity()
    their_logging.set_verbosity(logging.ERROR)
    their_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        their_logging.set_verbosity(verbosity)
