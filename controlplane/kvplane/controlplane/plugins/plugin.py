"""Another package's policy, loaded. Whatever it does wrong becomes a `PolicyError`.

It sees a read-only copy of the snapshot and gives only an order. The stages that every policy
shares make the plan from that, so the plan is safe whatever the order is.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import FrozenInstanceError, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvplane import policy as public
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan
from kvplane.contract.settings import PolicySettings, by_priority, class_indexes
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.plugins.installed import PolicyError, Registration
from kvplane.controlplane.policy import decide_by
from kvplane.controlplane.policy.base import Policy

_HOOKS = ("bands", "order_in_band")
_MS = 1_000_000


class Plugin:
    def __init__(self, registration: Registration) -> None:
        self.name = registration.name
        self.package = registration.package
        self._entry_point = registration.entry_point
        self._class = self._load()

    def __str__(self) -> str:
        return f"The policy {self.name} of {self.package}"

    def decide(self, snapshot: Snapshot, settings: PolicySettings) -> Plan:
        settings = replace(settings, package=self.package)
        bands = keys = np.zeros(0, np.int64)
        if len(snapshot):  # an empty one is a node's greeting
            bands, keys = self._order(_view(snapshot, settings))
        return decide_by(_Ordered(snapshot, settings, bands, keys))

    def try_out(self) -> None:
        """Decide once for made-up requests, so that a plain mistake shows before nodes ask."""
        self._order(_made_up_view())

    def _order(self, view: public.Snapshot) -> tuple[Column, Column]:
        """Each request's band, and its key within the band."""
        with self._blamed("fails in __init__()", "Mend it"):
            policy = self._class(view)
        bands, keys = (self._call(policy, hook, len(view)) for hook in _HOOKS)
        return bands, keys

    def _load(self) -> type[public.Policy]:
        target = self._entry_point.value
        with self._blamed(f"cannot load {target}", "Mend it or install what it needs"):
            loaded = self._entry_point.load()
        if not (isinstance(loaded, type) and issubclass(loaded, public.Policy)):
            raise PolicyError(
                f"{self} is {target}, which is no subclass of kvplane.policy.Policy. "
                "Its entry point must name one, as module:Class."
            )
        if all(getattr(loaded, hook) is getattr(public.Policy, hook) for hook in _HOOKS):
            raise PolicyError(f"{self} orders nothing. Define bands() or order_in_band() in it.")
        return loaded

    def _call(self, policy: public.Policy, hook: str, rows: int) -> Column:
        with self._blamed(f"fails in {hook}()", "Mend it"):
            returned = getattr(policy, hook)()
            cells = np.asarray(returned)
        if cells.shape != (rows,):
            what = f"the shape {cells.shape}" if cells.ndim else f"one {type(returned).__name__}"
            raise PolicyError(
                f"{self} returns {what} from {hook}(), where the snapshot needs the shape "
                f"({rows},). Return one integer for each request."
            )
        if not np.can_cast(cells.dtype, np.int64):
            raise PolicyError(
                f"{self} returns {cells.dtype} from {hook}(). Return integers that fit an int64, "
                "so that every machine decides alike: divide with //, not /."
            )
        return cells.astype(np.int64)

    @contextmanager
    def _blamed(self, failure: str, cure: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, FrozenInstanceError) or "read-only" in str(error):
                cure = "A snapshot is read-only, so work on a .copy() of the column"
            cause = f"{type(error).__name__}: {error}{self._place_of(error)}"
            raise PolicyError(f"{self} {failure}: {cause}. {cure}.") from error

    def _place_of(self, error: BaseException) -> str:
        """The last line of the package's own code on the way to the error."""
        own = self._entry_point.value.partition(":")[0].partition(".")[0].strip()
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] == own:
                place = f" ({frame.f_code.co_filename}, line {line})"
        return place


class _Ordered(Policy):
    """It always gives keys, so the plan states its ranks and no lease counts on them lasting."""

    def __init__(
        self, snapshot: Snapshot, settings: PolicySettings, bands: Column, keys: Column
    ) -> None:
        super().__init__(snapshot, settings)
        self._bands = bands
        self._keys = keys

    def bands(self) -> Column:
        return self._bands

    def order_in_band(self) -> Column:
        return self._keys

    def peers(self) -> Column:
        return self.snapshot.requests.priority  # the node counts shares by it


def _view(snapshot: Snapshot, settings: PolicySettings) -> public.Snapshot:
    requests = snapshot.requests
    classes, _ = by_priority(settings.classes)
    own_class = class_indexes(requests.priority, settings.classes)
    columns = {
        "priority": requests.priority,
        "tenant": requests.tenant,
        "prompt": requests.prompt,
        "output": requests.known - requests.prompt,
        "owed": snapshot.owed,
        "owed_ns": snapshot.prefill_ns(),
        "resident": snapshot.resident,
        "arrived_ns": requests.arrived_ns,
        "first_token_ns": requests.first_token_ns,
        "ttft_ns": np.array([each.ttft_ns for each in classes])[own_class],
        "tpot_ns": np.array([each.tpot_ns for each in classes])[own_class],
    }
    return public.Snapshot(
        requests=public.Requests(**{name: _read_only(cells) for name, cells in columns.items()}),
        now_ns=snapshot.now_ns,
        free_blocks=snapshot.free_blocks,
        kv_blocks=snapshot.limits.kv_blocks,
        max_num_seqs=snapshot.limits.max_num_seqs,
        max_num_batched_tokens=snapshot.limits.max_num_batched_tokens,
    )


def _made_up_view() -> public.Snapshot:
    """A request that decodes, and two that wait."""
    columns: dict[str, ArrayLike] = {
        "priority": [1, 0, 1],
        "tenant": [0, 1, 0],
        "prompt": [900, 50, 200],
        "output": [7, 0, 0],
        "owed": [1, 50, 200],
        "owed_ns": [_MS, 2 * _MS, 8 * _MS],
        "resident": [True, False, False],
        "arrived_ns": [100 * _MS, 300 * _MS, 400 * _MS],
        "first_token_ns": [200 * _MS, 0, 0],
        "ttft_ns": [10_000 * _MS, 1000 * _MS, 10_000 * _MS],
        "tpot_ns": [200 * _MS, 50 * _MS, 200 * _MS],
    }
    return public.Snapshot(
        requests=public.Requests(**{name: _read_only(cells) for name, cells in columns.items()}),
        now_ns=500 * _MS,
        free_blocks=43,
        kv_blocks=100,
        max_num_seqs=2,
        max_num_batched_tokens=2048,
    )


def _read_only(cells: ArrayLike) -> NDArray[Any]:
    """A copy over bytes, which numpy will not make writeable again."""
    array = np.asarray(cells)
    return np.frombuffer(array.tobytes(), array.dtype)
