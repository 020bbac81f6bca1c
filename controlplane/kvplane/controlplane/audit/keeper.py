"""A scheduler's hold on the audit: it commits segments, prunes, and knows whether that works.

No failure ends it, and none is silent. Each is logged and counted, and is tried again.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import sqlalchemy as sa

from kvplane.common.errors import MalformedError, UserError
from kvplane.contract.record.segment import NewerFormatError
from kvplane.controlplane.audit.store.clock import SteadyClock
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database, NewerSchemaError
from kvplane.controlplane.audit.store.pruning import tidy
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.audit.store.sqlite import ReplacedError
from kvplane.controlplane.audit.store.tables import epochs
from kvplane.controlplane.metrics import Metrics, Result

log = logging.getLogger(__name__)

_PROBE_EVERY_S = 2.0
_PROBE_TIMEOUT_S = 20.0
# A probe writes no row, so it passes on a full disk. It overrules only an old failure of a commit.
_COMMIT_FAILURE_COUNTS_S = 30.0
_LOG_AGAIN_S = 60.0
_SHORTEST_PAUSE = timedelta(seconds=1)
_LONGEST_PAUSE = timedelta(minutes=1)
_EMPTY_WRITE = sa.update(epochs).values(sealed=epochs.c.sealed).where(sa.false())
_EXPECTED = (UserError, NewerFormatError)


class Keeper:
    def __init__(
        self,
        database: Database,
        retention: Retention | None,
        metrics: Metrics,
        on_health: Callable[[bool], object],
    ) -> None:
        """Start watching the database, and pruning it unless `retention` is None."""
        self._database = database
        self._metrics = metrics
        self._health = _Health(metrics, on_health)
        self._schema_in_doubt = True
        self._has_had_schema = False
        self._commit_failed_at = -math.inf
        self._stopping = threading.Event()
        ages = retention.ages if retention else []
        self.clock = SteadyClock(probation=max(ages, default=timedelta()))
        threading.Thread(target=self._watch, name="audit probe", daemon=True).start()
        if retention:
            pause = max(_SHORTEST_PAUSE, min([_LONGEST_PAUSE, *(age / 4 for age in ages)]))
            args = retention, pause.total_seconds()
            threading.Thread(target=self._prune, args=args, name="retention", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()

    def record(self, payload: bytes) -> bool:
        """Commit a segment. Return False if the database had it already."""
        metrics = self._metrics
        began = time.monotonic()
        try:
            with self._in_use():
                is_new = store(self._database, payload)
        except MalformedError as error:
            metrics.segments[Result.REFUSED].inc()
            log.error("Refusing a segment, which its node will keep as *.damaged: %s", error)
            raise
        except Exception as error:
            metrics.segments[Result.FAILED].inc()
            if not isinstance(error, ReplacedError):  # that is over once it is noticed
                self._commit_failed_at = time.monotonic()
            self._health.fail(error)
            raise
        metrics.segments[Result.COMMITTED if is_new else Result.DUPLICATE].inc()
        metrics.commit_seconds.observe(time.monotonic() - began)
        metrics.last_commit.set_to_current_time()
        self._commit_failed_at = -math.inf
        self._health.recover()
        return is_new

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """After a failure, another database may stand in the place of the one that was checked."""
        try:
            if self._schema_in_doubt:
                self._check_schema()
            yield
        except UserError as error:
            self._schema_in_doubt = True
            if isinstance(error, ReplacedError):
                self._has_had_schema = False
                self._metrics.replacements.inc()
                log.error("%s", error)
            raise

    def _check_schema(self) -> None:
        try:
            self._database.prepare()
        except NewerSchemaError:
            if not self._has_had_schema:  # in a rolling upgrade, running schedulers write on
                raise
        self._has_had_schema = True
        self._schema_in_doubt = False

    def _watch(self) -> None:
        while not self._stopping.is_set():
            # A frozen server keeps its connections alive, and so would hold a probe for ever.
            silence = UserError(f"The database {self._database} does not answer.")
            alarm = threading.Timer(_PROBE_TIMEOUT_S, self._health.fail, [silence])
            alarm.daemon = True
            alarm.start()
            try:
                self._probe()
            except Exception as error:
                if not self._stopping.is_set():
                    self._health.fail(error)
            alarm.cancel()
            self._stopping.wait(_PROBE_EVERY_S)

    def _probe(self) -> None:
        with self._in_use(), self._database.transaction(writes=True) as connection:
            connection.execute(_EMPTY_WRITE)
            self.clock.read(connection)
        if time.monotonic() - self._commit_failed_at > _COMMIT_FAILURE_COUNTS_S:
            self._health.recover()

    def _prune(self, retention: Retention, pause_s: float) -> None:
        while not self._stopping.wait(pause_s):
            try:
                with self._in_use():
                    tidy(self._database, retention, self.clock.read, self._note_pruned)
            except Exception as error:
                self._metrics.prune_failures.inc()
                told = "The audit is not pruned this time: %s"
                log.warning(told, error, exc_info=not isinstance(error, _EXPECTED))
            else:
                self._metrics.last_prune.set_to_current_time()

    def _note_pruned(self, removed: Counter[str]) -> None:
        for table, rows in removed.items():
            self._metrics.pruned[table].inc(rows)


class _Health:
    """Whether segments can be committed. A failure is logged at once, and then once a minute."""

    def __init__(self, metrics: Metrics, on_change: Callable[[bool], object]) -> None:
        self._gauge = metrics.audit_up
        self._on_change = on_change
        self._lock = threading.Lock()
        self._logged_at: float | None = None  # while it fails
        self._up: bool | None = None
        self._set(up=True)

    def fail(self, error: Exception) -> None:
        with self._lock:
            self._set(up=False)
            now = time.monotonic()
            if isinstance(error, ReplacedError):  # the keeper has logged each
                return
            if self._logged_at is None or now - self._logged_at > _LOG_AGAIN_S:
                self._logged_at = now
                told = "The audit cannot be committed, so nodes keep it in their spools. %s"
                log.error(told, error, exc_info=None if isinstance(error, _EXPECTED) else error)

    def recover(self) -> None:
        with self._lock:
            self._set(up=True)
            if self._logged_at is not None:
                log.info("The audit can be committed again")
            self._logged_at = None

    def _set(self, up: bool) -> None:
        if up != self._up:
            self._up = up
            self._gauge.set(up)
            self._on_change(up)
