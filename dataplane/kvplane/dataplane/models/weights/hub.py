"""The Hugging Face hub and its cache, with errors that say what to do."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from huggingface_hub import HfApi, constants, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kvplane.common.errors import UserError


class Listing(NamedTuple):
    commit: str
    files: list[str]


@dataclass(frozen=True)
class Hub:
    """Without these, the hub's client takes its own settings."""

    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def find(self, name: str, revision: str | None, files: list[str]) -> Path:
        """The folder of that name, or else one with those files of the hub's repository."""
        path = Path(name).expanduser()
        if is_folder(name):
            return path.resolve()
        if path.is_file():
            raise UserError(f"{name} is a file, and not GGUF. Name the folder that holds it.")
        if is_path(name):
            raise UserError(f"There is no folder {name}. Check the path.")
        try:
            with _explained(name, revision):
                return self._snapshot(name, revision, files)
        except UserError:
            if folder := self.cached(name, revision, files):
                return folder
            raise

    def cached(self, name: str, revision: str | None, files: list[str]) -> Path | None:
        """The folder of what has been downloaded, unless it is known to lack some of those."""
        try:
            return self._snapshot(name, revision, files, local_files_only=True)
        except (OSError, HFValidationError):
            return None

    def listing(self, name: str, revision: str | None) -> Listing:
        with _explained(name, revision):
            info = HfApi(token=self.token).model_info(
                name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        return Listing(info.sha or "", [sibling.rfilename for sibling in info.siblings or ()])

    @contextmanager
    def start_of(
        self, name: str, commit: str, file: str, longest: int
    ) -> Iterator[tuple[IO[bytes], int]]:
        """A stream of a file's first bytes, which come as they are read, and the file's size."""
        asked = {"Range": f"bytes=0-{longest - 1}", "Accept-Encoding": "identity"}
        with ExitStack() as stack:
            with _explained(name, commit):
                request = get_session().stream(
                    "GET",
                    hf_hub_url(name, file, revision=commit),
                    headers=build_hf_headers(token=self.token) | asked,
                    follow_redirects=True,
                    timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                )
                response = stack.enter_context(request)
                hf_raise_for_status(response)
                # A mirror may ignore the range, and send the whole file.
                length = response.headers.get("Content-Range") or response.headers["Content-Length"]
                size = int(length.rpartition("/")[2])

            def chunks() -> Iterator[bytes]:
                with _explained(name, commit):
                    yield from response.iter_bytes()

            yield io.BufferedReader(_Chunks(chunks())), size

    def _snapshot(self, name: str, revision: str | None, files: list[str], **how: Any) -> Path:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=files,
            cache_dir=self.download_dir,
            token=self.token,
            **how,
        )
        return Path(folder)


def is_folder(name: str) -> bool:
    return bool(name) and Path(name).expanduser().is_dir()


def is_path(name: str) -> bool:
    """No name on the hub starts so."""
    return name.startswith((".", "/", "~"))


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client's own errors come through unwrapped.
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
