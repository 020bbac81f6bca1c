"""The last policy settings that a node saw, on disk, for a start while no scheduler answers."""

import logging
import os
from pathlib import Path

import msgspec

from kvplane.common.errors import SettingsError
from kvplane.contract.settings import PolicySettings

log = logging.getLogger(__name__)


class KeptPolicy:
    """A fault of the file is logged and costs nothing else. Unknown keys are ignored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "policy.json"
        self._kept: PolicySettings | None = None

    def read(self) -> PolicySettings | None:
        try:
            self._kept = msgspec.json.decode(self._path.read_bytes(), type=PolicySettings)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError, SettingsError) as error:
            log.warning("Ignoring the policy settings in %s: %s", self._path, error)
        return self._kept

    def write(self, settings: PolicySettings) -> None:
        if settings == self._kept:
            return
        self._kept = settings
        draft = self._path.with_suffix(f".{os.getpid()}")  # nodes may share a spool
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(settings))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            log.warning("Cannot keep the policy settings in %s: %s", self._path, error)
