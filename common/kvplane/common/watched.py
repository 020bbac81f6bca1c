"""What some files hold now, so that a certificate or a key can be replaced without a restart."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from kvplane.common.errors import UserError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

LOOK_EVERY_S = 1.0


class Watched(Generic[Value]):
    """`load` raises UserError for bad files. At first that is fatal; later, the old value stays."""

    def __init__(self, paths: Iterable[str | None], load: Callable[[], Value]) -> None:
        self._paths = [path for path in paths if path]
        self._load = load
        self._lock = threading.Lock()
        self._looked = time.monotonic()
        self._stamps = self._stamp()
        self._value = load()

    @property
    def value(self) -> Value:
        with self._lock:
            now = time.monotonic()
            if now - self._looked >= LOOK_EVERY_S:
                self._looked = now
                self._refresh()
            return self._value

    def _refresh(self) -> None:
        stamps = self._stamp()
        if stamps == self._stamps:
            return
        self._stamps = stamps
        try:
            self._value = self._load()
        except UserError as error:
            log.error("%s What was read before stays in use", error)
        else:
            log.info("Read %s again", ", ".join(self._paths))

    def _stamp(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(path) for path in self._paths]


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = Path(path).stat()  # through links, which is how Kubernetes swaps a Secret
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
