"""The calls in flight, under their callers' ids, which are neither unique nor trusted."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.streams import Choices


@dataclass(eq=False)
class Call:
    """An abort may come before the call's choices have started."""

    tenant: str
    _choices: Choices | None = None
    _starting: asyncio.Timeout | None = None  # an abort makes it run out
    _aborted: bool = False

    async def attach(self, start: Awaitable[Choices]) -> Choices | None:
        """Wait for the choices to start. None if an abort comes first."""
        try:
            async with asyncio.timeout(None) as self._starting:
                self._choices = await start
        except TimeoutError:
            return None
        finally:
            self._starting = None
        if self._aborted:
            self._choices.abort()
        return self._choices

    def abort(self) -> None:
        if self._starting and not self._aborted:
            self._starting.reschedule(0)
        self._aborted = True
        if self._choices:
            self._choices.abort()


@dataclass
class _Namesakes:
    first_tenant: str
    contested: bool = False  # two tenants have used the id, even if one has since finished
    calls: set[Call] = field(default_factory=set)


class Calls:
    def __init__(self) -> None:
        self._by_id: dict[str, _Namesakes] = {}

    def add(self, request_id: str, call: Call) -> None:
        namesakes = self._by_id.setdefault(request_id, _Namesakes(call.tenant))
        namesakes.contested |= call.tenant != namesakes.first_tenant
        namesakes.calls.add(call)

    def remove(self, request_id: str, call: Call) -> None:
        calls = self._by_id[request_id].calls
        calls.remove(call)
        if not calls:
            del self._by_id[request_id]

    def abort(self, request_id: str, caller: Caller) -> None:
        namesakes = self._by_id.get(request_id)
        # A gateway aborts for all its clients, and they choose the ids. Unless it says whose
        # call it means, one tenant could end another's by reusing its id and hanging up.
        if not request_id or not namesakes or (namesakes.contested and not caller.claims.tenant):
            return
        for call in namesakes.calls:
            if caller.may_abort(call.tenant):
                call.abort()
