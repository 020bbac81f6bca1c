"""Times a real node's steps as its clients see them.

The gap between two tokens of a stream is one whole step: the model, the engine, the scheduler's
round trip, the audit and the front end. A *ramp* adds requests to the running batch a few at a
time, so the work of each step is known without a look inside the node.
"""

import math
import random
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import cycle
from statistics import fmean, median_low

from kvplane.contract.cost import DENSE, PS_PER_NS, StepCost, Work, pairs
from kvplane.dataplane.engine.cost_meter import Sample, fit_step_cost
from kvplane.tools.simulator.cost_file import CostFile
from kvplane.tools.simulator.real_node import RealNode, Stream
from kvplane.tools.traces.trace import NS_PER_S

MAX_NUM_SEQS = 256
LONGEST_PROMPT = 2048
# One class, and budget for the longest prompt beside a full batch: no prefill is ever split.
NODE_FLAGS = (
    "--scheduling-policy=fcfs",
    f"--max-num-seqs={MAX_NUM_SEQS}",
    f"--max-num-batched-tokens={LONGEST_PROMPT + MAX_NUM_SEQS}",
)

# Many short contexts and few long ones tell the cost of a row from that of its context.
_PROMPT_RANGES = ((64, 512), (8, 64), (384, LONGEST_PROMPT))
_RAMPS = 9
_LONGEST_STALL = 2  # times the fitted step; what takes longer is taken for an accident
_WINDOW_STEPS = 6
_WINDOW_NS = 20_000_000  # at least, since a fast node's tokens come in bunches


class StepTimer:
    def __init__(
        self, node: RealNode, temperature: float, on_sample: Callable[[], object] = lambda: None
    ) -> None:
        self.samples: list[Sample] = []
        self._outside_ns: list[int] = []
        self._node = node
        self._temperature = temperature
        self._on_sample = on_sample
        self._longest = min(LONGEST_PROMPT, node.max_model_len // 2)
        self._prompt_ranges = cycle(_PROMPT_RANGES)
        self._draw = random.Random(0)

    @property
    def request_ns(self) -> int:
        """What a request's first token takes besides steps."""
        return max(0, median_low(self._outside_ns))

    def cost_file(self, expert_permille: int = DENSE) -> CostFile:
        """From all that has been timed so far."""
        return CostFile(
            request_ps=self.request_ns * PS_PER_NS,
            pool_tokens=self._node.pool_tokens,
            state_tokens=self._node.state_tokens,
            max_model_len=self._node.max_model_len,
            **asdict(fit_mean_cost(self.samples, expert_permille)),
        )

    async def measure(self, duration_s: float) -> list[Sample]:
        await self.warm_up()
        until = time.monotonic() + duration_s
        while time.monotonic() < until or len(self.samples) < _RAMPS:
            await self.ramp(duration_s / _RAMPS)
        return self.samples

    async def warm_up(self) -> None:
        await Stream(self._node, self._longest, 2).reach(3)

    async def ramp(self, duration_s: float) -> None:
        """Grow a batch until time is up, a request ends, or the slots or half the pool are full."""
        await self._time_lone_request()
        until = time.monotonic() + duration_s
        prompt_range = next(self._prompt_ranges)
        streams: list[Stream] = []
        try:
            while (
                await self._grow(streams, prompt_range)
                and time.monotonic() < until
                and len(streams) * 9 // 8 < MAX_NUM_SEQS
                and self._held_tokens(streams) <= self._node.pool_tokens // 2
            ):
                self._on_sample()
        finally:
            for stream in streams:
                await stream.close()
        await Stream(self._node, 1, 2).reach(3)  # by its end the node has dropped the others

    def _held_tokens(self, streams: list[Stream]) -> int:
        return _context(streams, time.monotonic_ns()) + len(streams) * self._node.state_tokens

    async def _time_lone_request(self) -> None:
        stream = Stream(self._node, 1, 1 + _WINDOW_STEPS, self._temperature)
        await stream.reach(2 + _WINDOW_STEPS)
        self._outside_ns.append(outside_steps_ns(stream))

    async def _grow(self, streams: list[Stream], prompt_range: tuple[int, int]) -> bool:
        """Add to `streams`, and time their steps. False if one of them has ended."""
        running = streams.copy()
        joining = [self._start(prompt_range) for _ in range(1 + len(streams) // 8)]
        streams += joining
        for stream in joining:
            await stream.reach(1)
        metronome = streams[0]
        times = metronome.token_times_ns
        await metronome.reach(len(times) + 1)
        first = len(times) - 1
        await metronome.reach(first + 1 + _WINDOW_STEPS)
        while times[-1] - times[first] < _WINDOW_NS and not metronome.ended:
            await metronome.reach(len(times) + 1)
        if any(stream.ended for stream in streams):
            return False
        if len(joining) == 1 and (prefill := prefill_sample(running, joining[0], self.request_ns)):
            self.samples.append(prefill)
        self.samples.append(decode_sample(streams, first))
        return True

    def _start(self, prompt_range: tuple[int, int]) -> Stream:
        least, most = (math.log(min(bound, self._longest)) for bound in prompt_range)
        prompt_tokens = round(math.exp(self._draw.uniform(least, most)))
        max_tokens = self._node.max_model_len - prompt_tokens
        return Stream(self._node, prompt_tokens, max_tokens, self._temperature)


def fit_mean_cost(samples: Sequence[Sample], expert_permille: int = DENSE) -> StepCost:
    """The fit leans to the quicker steps, but a request's latency has the slow ones in it too."""
    cost = fit_step_cost(samples, expert_permille)
    ratios = (took_ns / max(1, cost.step_ns(work)) for work, took_ns in samples)
    return cost.scaled(fmean(min(ratio, _LONGEST_STALL) for ratio in ratios))


def outside_steps_ns(lone: Stream) -> int:
    """A prompt of one token is no more work than a decode. What does it take beyond that?"""
    times = lone.token_times_ns
    return times[0] - lone.sent_ns - (times[-1] - times[0]) // (len(times) - 1)


def prefill_sample(running: Sequence[Stream], joined: Stream, request_ns: int = 0) -> Sample | None:
    """The step that took in a whole prompt beside the decodes of `running`."""
    began_ns = joined.sent_ns + request_ns
    ended_ns = joined.token_times_ns[0]
    if running:
        times = running[0].token_times_ns
        index = min(range(1, len(times)), key=lambda index: abs(times[index] - ended_ns))
        began_ns = times[index - 1]
        ended_ns = times[index]
    context = _context(running, (began_ns + ended_ns) // 2)
    rows = len(running)
    prompt_tokens = joined.prompt_tokens
    work = Work(rows + prompt_tokens, rows + 1, context, pairs(0, prompt_tokens))
    # Tokens that came in one bunch tell nothing of the step between them.
    return (work, ended_ns - began_ns) if ended_ns - began_ns > NS_PER_S // 10_000 else None


def decode_sample(streams: Sequence[Stream], first: int) -> Sample:
    """The mean of the steps since the first stream's token at index `first`."""
    times = streams[0].token_times_ns
    context = _context(streams, (times[first] + times[-1]) // 2)
    mean_ns = (times[-1] - times[first]) // (len(times) - 1 - first)
    return Work(len(streams), len(streams), context, 0), mean_ns


def _context(streams: Sequence[Stream], at_ns: int) -> int:
    return sum(s.prompt_tokens + bisect_left(s.token_times_ns, at_ns) for s in streams)
