"""What to send: a made-up trace, and text for a trace's rows."""

import random
from itertools import accumulate

from kvplane.tools.traces.trace import NS_PER_S, Row, Trace

# Each is one token in common vocabularies, so a prompt needs no tokenizer to have its length.
_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what
    all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than
""".split()  # noqa: SIM905


def synthetic(requests: int, prompt_tokens: int, output_tokens: int, rate: float | None) -> Trace:
    """Arrivals are a Poisson process, the same in every run. With no rate, all come at once."""
    chance = random.Random(0)
    gaps = [chance.expovariate(rate) if rate else 0 for _ in range(requests - 1)]
    return [
        Row(
            number=number,
            arrival_ns=round(at_s * NS_PER_S),
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            pieces=(number,),
        )
        for number, at_s in enumerate(accumulate(gaps, initial=0.0))
    ]


def prompt_text(row: Row, run: str) -> str:
    """Two rows of one run agree for as long as their pieces do. Two runs share no prefix."""
    words: list[str] = []
    for place, piece in enumerate(row.pieces, 1):
        count = row.prompt_tokens - len(words) if place == len(row.pieces) else row.piece_tokens
        words += random.Random(f"{run} {piece}").choices(_WORDS, k=count)
    return " ".join(words)
