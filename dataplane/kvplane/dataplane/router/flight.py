"""A request in flight, with all that another node would need to go on with it."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvplane.dataplane.protocol.messages import Abort, Ended
from kvplane.dataplane.protocol.submission import Submission

if TYPE_CHECKING:
    from kvplane.dataplane.router.node import Node


@dataclass(eq=False, slots=True)
class Flight:
    """One choice of a response. At most one node has it, and only that node's news of it counts."""

    submission: Submission  # as the front end made it
    output: "array[int]" = field(default_factory=lambda: array("i"))
    attempts: int = 0  # how many times a node has been given it

    node: "Node | None" = None
    accepted: bool = False  # by that node's engine
    resident: bool = False  # it holds KV there
    output_before: int = 0  # how many tokens it came to that node with
    abort: Abort | None = None  # on its way to that node

    refusals: dict[str, Ended] = field(default_factory=dict)  # by the node's run
    waiting_since_ns: int | None = None  # for any node that can take it
    losses: int = 0  # how many nodes have died under it
    suspect: bool = False  # it may be what kills them

    left: set[str] = field(default_factory=set)  # the runs of nodes where it has yet to end
    rests_until_ns: int = 0  # it is not moved before then, unless its node drains
    copy_failed: bool = False  # of its KV, from that node
    cached_tokens: int = 0  # on the node that gave it its first token

    admitted_ns: int | None = None  # the first, on any node
    first_token_ns: int | None = None

    @property
    def id(self) -> str:
        return self.submission.id

    @property
    def known_tokens(self) -> int:
        return self.submission.prompt_tokens + len(self.output)

    @property
    def advanced(self) -> bool:
        """Whether its latest node has given it a token."""
        return len(self.output) > self.output_before

    @property
    def rejections(self) -> list[Ended]:
        """The answers of the nodes that had no room for it."""
        return [end for end in self.refusals.values() if end.rejection]

    @property
    def next_attempt(self) -> Submission:
        return replace(
            self.submission,
            attempt=self.attempts,
            output=self.output.tobytes(),
            first_token_ns=self.first_token_ns,
            cached_tokens=self.cached_tokens,
            admitted_ns=self.admitted_ns,
        )
