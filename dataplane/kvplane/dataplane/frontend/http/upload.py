"""A body that has come whole. A large one is parsed on a thread, ranked by its headers alone."""

from collections.abc import Callable
from functools import partial

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.engine_client import Intake
from kvplane.dataplane.frontend.http.openai.parsing import SomeBody, parse
from kvplane.dataplane.frontend.preparing import Preparer, Result, ticket_for


class Upload:
    def __init__(self, intake: Intake, preparer: Preparer, caller: Caller, data: bytes) -> None:
        self.intake = intake
        self.ticket = ticket_for(caller)
        self._preparer = preparer
        self._caller = caller
        self._data = data

    async def parse(self, kind: type[SomeBody]) -> SomeBody:
        return await self._run(partial(parse, kind, self._data))

    async def convert(self, to_request: Callable[[Caller], Result]) -> Result:
        return await self._run(partial(to_request, self._caller))

    async def _run(self, work: Callable[[], Result]) -> Result:
        return await self._preparer.run(self.ticket, "parsing", len(self._data), work)
