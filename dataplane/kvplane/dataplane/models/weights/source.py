"""From a hub name or a path to checked files on disk. No code of the model's is fetched."""

import glob
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvplane.common.errors import Problems, UserError
from kvplane.dataplane.images.processors import PROCESSOR_FILES, family_of
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.gguf.location import GgufFiles, find_gguf
from kvplane.dataplane.models.implementation import ThroughTransformers, choose_implementation
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.quantisation.side_files import SIDE_FILES
from kvplane.dataplane.models.weights.files import (
    INDEX_FILE,
    SINGLE_FILE,
    locate_tensors,
    shard_names,
)
from kvplane.dataplane.models.weights.hub import Hub, is_folder
from kvplane.dataplane.models.weights.revision import fingerprint, fingerprint_of
from kvplane.dataplane.models.weights.shard import split
from kvplane.dataplane.runner.options import (
    ModelOptions,
    check_speculation,
    settle_dtype,
    with_kv_cache,
)
from kvplane.dataplane.text.tokenizer_files import (
    TOKENIZER_FILES,
    VOCABULARIES,
    load_tokenizer,
    vocabulary_file,
)

if TYPE_CHECKING:
    from kvplane.dataplane.models.gguf.folder import GgufFolder

_SAFETENSORS = SINGLE_FILE, INDEX_FILE
CONFIG_FILES = ["config.json", "generation_config.json", *SIDE_FILES]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    revision: str  # the hub's commit, a GGUF file's hash, "dummy", or "" for a local folder
    tokenizer_folder: Path


def find_config(model: str, revision: str | None, hub: Hub) -> Path:
    """A folder with the model's config. No weights are downloaded."""
    if files := find_gguf(model, revision, hub, preferred=_SAFETENSORS):
        folder = _folder_for(files)
        folder.write_model()
        return folder.path
    return _find(model, revision, hub, ["config.json", *SIDE_FILES])


def find_tokenizer(name: str, revision: str | None, hub: Hub) -> Path:
    if files := find_gguf(name, revision, hub, preferred=VOCABULARIES):
        folder = _folder_for(files)
        folder.write_tokenizer()
        return folder.path
    return hub.find(name, revision, TOKENIZER_FILES)


def find_without_weights(
    model: str, revision: str | None, hub: Hub, tokenizer_folder: Path | None
) -> ModelSource:
    """A model's config and tokenizer. Its revision is "" if only absent weights would tell it."""
    if files := find_gguf(model, revision, hub, preferred=_SAFETENSORS):
        made = _folder_for(files)
        made.write_model()
        if tokenizer_folder is None:
            made.write_tokenizer()
        commit = files.commit or fingerprint_of(files.paths)
        return ModelSource(made.path, commit, tokenizer_folder or made.path)
    small_files = [*CONFIG_FILES, *([] if tokenizer_folder else TOKENIZER_FILES)]
    folder = _find(model, revision, hub, small_files)
    if is_folder(model):
        commit = fingerprint(folder) if any(folder.glob("*.safetensors")) else ""
    else:
        commit = folder.name
    return ModelSource(folder, commit, tokenizer_folder or folder)


def fetch_model(
    model: str,
    revision: str | None = None,
    *,
    hub: Hub = Hub(),  # noqa: B008
    options: ModelOptions = ModelOptions(),  # noqa: B008
    tokenizer_folder: Path | None = None,
    max_model_len: int | None = None,
    weights: bool = True,
) -> ModelSource:
    """Find or download a model, and raise UserError unless it is whole and supported.

    The error names every problem that shows before the weights download. Without `weights`, that
    is as far as it goes.
    """
    only_gguf = options.load_format == "gguf"
    if files := find_gguf(model, revision, hub, preferred=() if only_gguf else _SAFETENSORS):
        return _fetch_gguf(files, options, tokenizer_folder, max_model_len, weights)
    small_files = [*CONFIG_FILES, INDEX_FILE, *([] if tokenizer_folder else TOKENIZER_FILES)]
    folder = _find(model, revision, hub, small_files)
    if only_gguf:
        raise UserError(f"--load-format is gguf, but {model} has no GGUF file. Leave the flag out.")
    tokenizer_folder = tokenizer_folder or folder
    problems = Problems()
    chosen = None
    with problems.noted():
        chosen = _check_config(folder, options, max_model_len)
    commit = "" if is_folder(model) else folder.name
    dummy = options.load_format == "dummy"
    missing: list[str] = []
    with problems.noted():
        if commit and not dummy:
            missing = [name for name in shard_names(folder) if not (folder / name).is_file()]
        if not (missing or dummy):
            locate_tensors(folder)
    with problems.noted():
        vocabulary_file(tokenizer_folder)
        # This takes seconds, so a node that can start at once does it while its engine loads.
        if missing or problems.found or not weights:
            load_tokenizer(tokenizer_folder)
    # This too takes seconds, and an engine that can start at once finds the same.
    if isinstance(chosen, ThroughTransformers) and (missing or problems.found or not weights):
        with problems.noted():
            _check_flags(chosen.config_from_child(), options, max_model_len)
    problems.raise_any()
    if missing and weights:
        # By commit, so that the weights match the config even if the branch has just moved.
        hub.find(model, commit, [glob.escape(name) for name in missing])
        locate_tensors(folder)
    return ModelSource(folder, "dummy" if dummy else commit, tokenizer_folder)


def _find(model: str, revision: str | None, hub: Hub, files: list[str]) -> Path:
    """With its image processor, if it has one. Offline, a model without that still serves text."""
    folder = hub.find(model, revision, files)
    if not is_folder(model):
        with suppress(UserError):
            if family_of(folder):
                hub.find(model, folder.name, PROCESSOR_FILES)
    return folder


def _fetch_gguf(
    files: GgufFiles,
    options: ModelOptions,
    tokenizer_folder: Path | None,
    max_model_len: int | None,
    weights: bool,
) -> ModelSource:
    folder = _folder_for(files)
    problems = Problems()
    with problems.noted():
        folder.write_model()
        _check_config(folder.path, options, max_model_len)
    with problems.noted():
        if tokenizer_folder is None:
            folder.write_tokenizer()
        elif files.paths and weights and not problems.found:
            vocabulary_file(tokenizer_folder)
        else:
            load_tokenizer(tokenizer_folder)
    problems.raise_any()
    dummy = options.load_format == "dummy"
    if weights and not (files.paths or dummy):
        return _fetch_gguf(files.downloaded(), options, tokenizer_folder, max_model_len, weights)
    revision = "dummy" if dummy else files.commit or fingerprint_of(files.paths)
    return ModelSource(folder.path, revision, tokenizer_folder or folder.path)


def _folder_for(files: GgufFiles) -> "GgufFolder":
    # Here, so that other models start without these imports.
    from kvplane.dataplane.models.gguf.folder import GgufFolder

    return GgufFolder(files)


def _check_config(
    folder: Path, options: ModelOptions, max_model_len: int | None
) -> ModelConfig | ThroughTransformers:
    chosen = choose_implementation(folder, options)
    if isinstance(chosen, ModelConfig):
        _check_flags(chosen, options, max_model_len)
    return chosen


def _check_flags(config: ModelConfig, options: ModelOptions, max_model_len: int | None) -> None:
    problems = Problems()
    with problems.noted():
        config = with_quantisation(config, options.quantization)
    with problems.noted():
        split(config, options.tensor_parallel_size)
    with problems.noted():
        settle_dtype(options.dtype, config)
        with_kv_cache(config, options)
    with problems.noted():
        check_speculation(config, options)
    with problems.noted():
        config.require_context("--max-model-len", max_model_len)
    problems.raise_any()
