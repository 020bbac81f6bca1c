"""From a hub name or a folder to checked files on disk. No code of the model's is fetched."""

import glob
from dataclasses import dataclass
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

from kvplane.contract.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.shards import INDEX_FILE, locate_tensors, shard_names

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    revision: str  # the hub's commit, or "" for a local folder


def fetch_model(model: str, revision: str | None = None) -> ModelSource:
    """Find or download a model, and raise UserError unless it is whole and supported."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        read_config(path)
        source = ModelSource(path.resolve(), "")
    elif path.is_file():
        raise UserError(f"{model} is a file. Name the folder with config.json and the weights.")
    elif model.startswith((".", "/", "~")):
        raise UserError(f"There is no folder {model}. Check the path.")
    else:
        folder = _download(model, revision, SMALL_FILES)
        read_config(folder)
        # By commit, so that the weights match the config even if the branch has just moved.
        _download(model, folder.name, [glob.escape(name) for name in shard_names(folder)])
        source = ModelSource(folder, folder.name)
    locate_tensors(source.folder)
    return source


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except Exception as error:  # The HTTP client's own errors come through unwrapped.
        try:
            return Path(
                snapshot_download(
                    model, revision=revision, allow_patterns=files, local_files_only=True
                )
            )
        except (OSError, HFValidationError):
            raise UserError(_explain(error, model, revision)) from error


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
