"""A trace: requests in order of arrival, with their sizes and no text."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.common.errors import UserError
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT

NS_PER_S = 10**9
PIECE_TOKENS = 512  # what one of Mooncake's hash ids stands for
FILLER, END, FIRST_PROMPT_TOKEN = range(3)  # token ids; outputs hold only the first two
MAX_TOKENS = 2048

_LATEST_NS = 2**62
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Row(NamedTuple):
    number: int  # from 0, in order of arrival in the whole trace; it picks the class
    arrival_ns: int
    prompt_tokens: int
    output_tokens: int
    pieces: tuple[int, ...]  # names each piece of the prompt; the last name covers all the rest
    piece_tokens: int = PIECE_TOKENS
    priority: int | None = None  # if the trace tells it, it picks the class in place of `number`
    tenant: str = DEFAULT_TENANT
    images: tuple[int, ...] = ()  # the tokens of each; together they end the prompt

    def prompt(self) -> NDArray[np.int32]:
        """Token ids that agree with another row's for as long as their pieces do."""
        tokens = np.full(self.prompt_tokens, self.pieces[-1], np.int32)
        if len(self.pieces) > 1:
            named = np.repeat(self.pieces[:-1], self.piece_tokens)
            tokens[: len(named)] = named
        return tokens + FIRST_PROMPT_TOKEN


Trace = Sequence[Row]


def mean_rate(trace: Trace) -> float | None:
    """Requests a second: one over the mean gap. None if all arrive at once."""
    span_ns = trace[-1].arrival_ns - trace[0].arrival_ns
    return (len(trace) - 1) * NS_PER_S / span_ns if span_ns else None


def part_numbers(count: int, start: Fraction, stop: Fraction) -> range:
    numbers = range(int(start * count), int(stop * count))
    if not numbers:
        raise UserError(f"That part of the {count} requests is empty. Widen --part.")
    return numbers


def part(trace: Trace, start: Fraction, stop: Fraction) -> Trace:
    """The rows between two shares of the trace. They keep their numbers and start at time 0."""
    rows = [trace[number] for number in part_numbers(len(trace), start, stop)]
    return [row._replace(arrival_ns=row.arrival_ns - rows[0].arrival_ns) for row in rows]


def with_images(trace: Trace, count: int, tokens: int, share: float) -> Trace:
    """The rows that get them are spread evenly, but in no period that classes could fall into."""
    images = (tokens,) * count
    return [
        row._replace(prompt_tokens=row.prompt_tokens + count * tokens, images=images)
        if row.number * _GOLDEN_RATIO % 1 < share
        else row
        for row in trace
    ]


def scalable_rate(trace: Trace) -> float:
    if (rate := mean_rate(trace)) is None:
        raise UserError(
            "All requests of the trace arrive at one time, so it has no rate to scale. "
            "Leave out --rate and --find-capacity, or give the requests times that differ."
        )
    return rate


def at_rate(trace: Trace, rate: float) -> Trace:
    """Scale all times alike, so that bursts keep their shape."""
    stretch = scalable_rate(trace) / rate
    if trace[-1].arrival_ns * stretch > _LATEST_NS:
        raise UserError(f"At {rate:g} requests a second the trace takes centuries. Raise --rate.")
    return [row._replace(arrival_ns=round(row.arrival_ns * stretch)) for row in trace]


def endless(trace: Trace) -> Iterator[Row]:
    """The trace played back to back, one mean gap apart, which keeps its rate.

    The rows are numbered on, as in one long file. No play shares a prefix with another.
    """
    yield from trace
    span_ns = trace[-1].arrival_ns - trace[0].arrival_ns
    period_ns = span_ns + span_ns // max(1, len(trace) - 1)
    fresh_pieces = count(1 + max(max(row.pieces) for row in trace))
    for play in count(1):
        # Prompts that differ in their first pieces share nothing, so the others may stay.
        renamed = dict(zip({row.pieces[0] for row in trace}, fresh_pieces, strict=False))
        for row in trace:
            yield row._replace(
                number=row.number + play * len(trace),
                arrival_ns=row.arrival_ns + play * period_ns,
                pieces=(renamed[row.pieces[0]], *row.pieces[1:]),
            )


def repeated(trace: Trace, plays: int) -> Trace:
    return list(islice(endless(trace), plays * len(trace)))


def common_max_tokens(trace: Trace) -> int:
    """One `max_tokens` for all, so that it tells a policy nothing about any one request."""
    return max(MAX_TOKENS, *(row.output_tokens for row in trace))
