"""From a hub name or a folder to checked files on disk. No code of the model's is fetched."""

import glob
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from kvplane.common.errors import Problems, UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.files import INDEX_FILE, locate_tensors, shard_names
from kvplane.dataplane.models.weights.shard import split
from kvplane.dataplane.runner.options import ModelOptions, settle_dtype, with_kv_cache
from kvplane.dataplane.text.tokenizer_files import TOKENIZER_FILES, load_tokenizer, vocabulary_file

CONFIG_FILES = ["config.json", "generation_config.json"]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    revision: str  # the hub's commit, "" for a local folder, or "dummy" for random weights
    tokenizer_folder: Path


@dataclass(frozen=True)
class Hub:
    """Without these, the hub's client takes its own settings."""

    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def find(self, name: str, revision: str | None, files: list[str]) -> Path:
        """The folder of that name, or else one with those files of the hub's repository."""
        path = Path(name).expanduser()
        if _is_folder(name):
            return path.resolve()
        if path.is_file():
            raise UserError(f"{name} is a file. Name the folder that holds it.")
        if name.startswith((".", "/", "~")):
            raise UserError(f"There is no folder {name}. Check the path.")
        download = partial(
            snapshot_download,
            name,
            revision=revision,
            allow_patterns=files,
            cache_dir=self.download_dir,
            token=self.token,
        )
        try:
            return Path(download())
        except Exception as error:  # The HTTP client's own errors come through unwrapped.
            try:
                return Path(download(local_files_only=True))
            except (OSError, HFValidationError):
                raise UserError(_explain(error, name, revision)) from error


def fetch_model(
    model: str,
    revision: str | None = None,
    *,
    hub: Hub = Hub(),
    options: ModelOptions = ModelOptions(),  # noqa: B008
    tokenizer_folder: Path | None = None,
    max_model_len: int | None = None,
    weights: bool = True,
) -> ModelSource:
    """Find or download a model, and raise UserError unless it is whole and supported.

    The error names every problem that shows before the weights download. Without `weights`, that
    is as far as it goes.
    """
    small_files = [*CONFIG_FILES, INDEX_FILE, *([] if tokenizer_folder else TOKENIZER_FILES)]
    folder = hub.find(model, revision, small_files)
    tokenizer_folder = tokenizer_folder or folder
    problems = Problems()
    with problems.noted():
        _check_config(folder, options, max_model_len)
    commit = "" if _is_folder(model) else folder.name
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
    problems.raise_any()
    if missing and weights:
        # By commit, so that the weights match the config even if the branch has just moved.
        hub.find(model, commit, [glob.escape(name) for name in missing])
        locate_tensors(folder)
    return ModelSource(folder, "dummy" if dummy else commit, tokenizer_folder)


def _check_config(folder: Path, options: ModelOptions, max_model_len: int | None) -> None:
    config = read_config(folder, options.hf_overrides)
    problems = Problems()
    with problems.noted():
        split(config, options.tensor_parallel_size)
    with problems.noted():
        settle_dtype(options.dtype, config)
        with_kv_cache(config, options)
    with problems.noted():
        config.require_context("--max-model-len", max_model_len)
    problems.raise_any()


def _is_folder(name: str) -> bool:
    return bool(name) and Path(name).expanduser().is_dir()


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if isinstance(error, HFValidationError):
        return f"{model!r} is neither a folder nor a hub name like owner/model. Check the spelling."
    if isinstance(error, GatedRepoError):
        return (
            f"{model} is gated. Accept its terms on its Hugging Face page, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return f"{model} has no revision {revision}. Name one of its branches, tags or commits."
    if isinstance(error, RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{model} is not a folder here, and the hub does not offer it (HTTP {status}). Check "
            "the spelling. For a private or gated model, set HF_TOKEN or run `hf auth login`."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{model} is not a folder here, is not whole in the cache, and cannot be downloaded "
        f"({cause}). Check the network, the free disk space and HF_HUB_OFFLINE, or name a folder."
    )
