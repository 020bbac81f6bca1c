"""Which GGUF files a name means: a file, or those of a folder or of a repository on the hub.

`owner/repository:Q4_K_M` and `owner/repository/file.gguf` choose among a repository's files.
"""

import glob
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from kvplane.common.errors import UserError
from kvplane.dataplane.models.weights.hub import Hub, Listing, is_folder, is_path

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_NO_MODEL = re.compile(r"mmproj|(^|[-._])imatrix([-_]unsloth)?\.gguf$|^\._", re.IGNORECASE)
_MOST_LISTED = 40


@dataclass(frozen=True)
class GgufFiles:
    """One model's, which are several if it is split."""

    names: list[str]
    folder: Path | None  # None until they are downloaded
    repository: str = ""
    revision: str | None = None  # as the user gave it
    commit: str = ""
    hub: Hub = Hub()  # noqa: RUF009

    @property
    def paths(self) -> list[Path]:
        """Links are not followed, since the hub's cache names their targets by hash."""
        return [self.folder / name for name in self.names] if self.folder else []

    def downloaded(self) -> "GgufFiles":
        # Not by commit, or the cache would not know the revision when it is offline.
        folder = self.hub.find(self.repository, self.revision, [*map(glob.escape, self.names)])
        return replace(self, folder=folder, commit=folder.name)


def find_gguf(
    name: str, revision: str | None, hub: Hub, preferred: Collection[str]
) -> GgufFiles | None:
    """None if the name means an ordinary model: it has no GGUF file, or a preferred file."""
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return GgufFiles(_parts(path.name), path.parent) if _is_gguf(path) else None
    place, wanted = _place_and_choice(name)
    if not is_folder(place):
        if is_path(place) or not place:
            return None
        return _on_hub(place, wanted, revision, hub, () if wanted else preferred)
    folder = Path(place).expanduser().resolve()
    if not wanted and any((folder / file).is_file() for file in preferred):
        return None
    names = _choose(_files_in(folder), wanted, place)
    return GgufFiles(names, folder) if names else None


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


def _place_and_choice(name: str) -> tuple[str, str]:
    """The folder or repository, and the type or file that the name asks for, if any."""
    if is_folder(name):
        return name, ""
    if name.lower().endswith(".gguf"):
        if is_path(name) or Path(name).parent.is_dir():
            raise UserError(f"There is no file {name}. Check the path.")
        parts = name.split("/")
        return "/".join(parts[:2]), "/".join(parts[2:])
    place, colon, wanted = name.rpartition(":")
    return (place, wanted) if colon and "/" not in wanted else (name, "")


def _on_hub(
    repository: str, wanted: str, revision: str | None, hub: Hub, preferred: Collection[str]
) -> GgufFiles | None:
    snapshot = hub.cached(repository, revision, [])
    if snapshot and any((snapshot / file).is_file() for file in preferred):
        return None
    try:
        listing = hub.listing(repository, revision)
    except UserError:
        listing = Listing(snapshot.name, _files_in(snapshot)) if snapshot else Listing("", [])
        if wanted and not _matching(listing.files, wanted):
            raise
    if any(file in listing.files for file in preferred):
        return None
    if not (names := _choose(listing.files, wanted, repository)):
        return None
    folder = hub.cached(repository, listing.commit, [])
    return GgufFiles(
        names=names,
        folder=folder if folder and all((folder / name).is_file() for name in names) else None,
        repository=repository,
        revision=revision,
        commit=listing.commit,
        hub=hub,
    )


def _files_in(folder: Path) -> list[str]:
    """The parts of a large model often have a folder of their own."""
    found = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [str(path.relative_to(folder)) for path in found]


def _choose(files: list[str], wanted: str, place: str) -> list[str]:
    matching = _matching(files, wanted)
    if len(matching) == 1:
        return _parts(matching[0])
    if matching:
        raise UserError(
            f"{place} has several GGUF models{f' of {wanted}' * bool(wanted)}: "
            f"{_listed(matching)}. Choose one, as in {place}/{matching[0]}"
            + ("." if wanted else f", or by its type, as in {place}:Q4_K_M.")
        )
    if wanted:
        models = _matching(files, "")
        cure = f"Choose one of these: {_listed(models)}" if models else f"Name it as {place}"
        raise UserError(f"{place} has no GGUF file for {wanted}. {cure}.")
    return []


def _matching(files: list[str], wanted: str) -> list[str]:
    """The first file of each model that has that name or type."""
    if wanted in files:
        return _parts(wanted)[:1]
    models = {
        _parts(file)[0]
        for file in files
        if file.endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(file).name)
    }
    # F16 is not BF16, and Q4_K is not Q4_K_M.
    has_type = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[-.]", re.IGNORECASE).search
    return sorted(filter(has_type, models) if wanted else models)


def _parts(name: str) -> list[str]:
    """All the files of a split model, from the name of any."""
    part = _PART.search(name)
    if not part or not int(part[2]):
        return [name]
    return [_PART.sub(f"-{n:05}-of-{part[2]}", name) for n in range(1, int(part[2]) + 1)]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
