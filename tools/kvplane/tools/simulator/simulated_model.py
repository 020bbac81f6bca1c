"""A model that computes nothing, and stops each request at a set length."""

from collections.abc import Callable

from kvplane.contract.cost import PS_PER_NS, StepCost, Work
from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.record.drafts import Draft
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, DraftAsk, StepOutput
from kvplane.tools.traces.trace import END, FILLER

STOP_TOKENS = frozenset({END})

Guess = Callable[[DraftAsk], Draft]
"""How many tokens a drafter proposes, and how many of the first are right."""


def stopping_at(length: int | None) -> SamplingParams:
    """The fake model ends a request when it has `length` tokens, prompt included.

    The length travels as the seed, which no snapshot holds, so no policy can see it.
    """
    return SamplingParams(seed=length or 0)


def stand_in(start: int, length: int, image: int) -> ImageSpan:
    """A span without pixels. Those with one `image` and length are the same."""
    return ImageSpan(start=start, length=length, digest=f"{image} {length}".encode(), inputs={})


class SimulatedModel:
    def __init__(self) -> None:
        self._output = StepOutput(tokens=[], counts=[])

    def swap(self, outgoing: list[tuple[int, int]], incoming: list[tuple[int, int]]) -> None:
        """There is no KV to copy."""

    def duplicate(self, copies: list[tuple[int, int]]) -> None:
        """Nor here."""

    def forward(self, batch: Batch) -> None:
        """There is nothing to compute."""

    def sample(self, batch: Batch) -> None:
        draws = self._draw_over_drafts(batch) if batch.drafts else self.draw(batch)
        self._output = StepOutput.of_draws(batch, draws)

    def collect(self) -> StepOutput:
        return self._output

    def token(self, sampling: SamplingParams, position: int) -> int:
        return END if position + 1 == sampling.seed else FILLER

    def draw(self, batch: Batch) -> list[int]:
        """`token` for each row, without the cost of a call."""
        rows = zip(batch.starts, batch.lengths, batch.sampling, strict=True)
        return [
            END if start + length + 1 == sampling.seed else FILLER
            for start, length, sampling in rows
            if sampling is not None
        ]

    def _draw_over_drafts(self, batch: Batch) -> list[int]:
        rows = enumerate(zip(batch.starts, batch.lengths, batch.sampling, strict=True))
        return [
            self.token(sampling, position)
            for row, (start, length, sampling) in rows
            if sampling is not None
            for position in range(start + length - batch.drafts.get(row, 0), start + length + 1)
        ]


class TimedModel(SimulatedModel):
    """Keeps the simulated clock, and moves it on by what each step, draft and swap costs."""

    def __init__(
        self, cost: StepCost, block_size: int, windows: tuple[int, ...] = (FULL_ATTENTION,)
    ) -> None:
        super().__init__()
        self.now_ns = 0
        self.guess: Guess | None = None  # if it is known how its output is guessed, as in a replay
        self._cost = cost
        self._footprint = Footprint(block_size, windows)

    def clock(self) -> int:
        return self.now_ns

    def swap(self, outgoing: list[tuple[int, int]], incoming: list[tuple[int, int]]) -> None:
        tokens = self._footprint.tokens_worth(len(outgoing) + len(incoming))
        self.now_ns += self._cost.swap_ns(tokens)

    def spend_on_drafts(self, passes: int, tokens: int) -> None:
        work = Work(0, 0, 0, 0, draft_passes=passes, draft_tokens=tokens)
        self.now_ns += self._cost.drafter_ps(work) // PS_PER_NS

    def forward(self, batch: Batch) -> None:
        work = batch.work
        if work.draft_passes:  # the drafter has had its time
            work = work._replace(draft_passes=0)
        self.now_ns += self._cost.step_ns(work)
