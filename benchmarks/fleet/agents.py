"""A made-up workload of agents: growing conversations over a few long system prompts."""

from itertools import count
from random import Random

from kvplane.tools.traces.trace import NS_PER_S, Row

SYSTEM_PROMPTS = 50
SYSTEM_TOKENS = 4000
PIECE_TOKENS = 250
MEAN_TURNS = 8
MOST_TURNS = 40
AT_A_TIME = 200  # conversations, of about 8,000 tokens: over twice what one node's pool holds


def agents(requests, seed=0):
    """Poisson arrivals at one a second, each the next turn of one of the open conversations.

    The kth system prompt is 1/k as popular as the first. A turn adds 250 to 1,500 tokens, which
    stand for the last answer and a tool's result, and its answer has 20 to 400.
    """
    random = Random(seed)
    names = count(SYSTEM_PROMPTS)
    weights = [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)]

    def begin():
        return random.choices(range(SYSTEM_PROMPTS), weights) * (SYSTEM_TOKENS // PIECE_TOKENS)

    conversations = [(begin(), 0) for _ in range(AT_A_TIME)]
    rows = []
    time_s = 0.0
    for number in range(requests):
        at = random.randrange(AT_A_TIME)
        pieces, turns = conversations[at]
        pieces = pieces + [next(names)] * random.randint(1, 6)
        row = Row(
            number=number,
            arrival_ns=round(time_s * NS_PER_S),
            prompt_tokens=len(pieces) * PIECE_TOKENS,
            output_tokens=random.randint(20, 400),
            pieces=tuple(pieces),
            piece_tokens=PIECE_TOKENS,
        )
        rows.append(row)
        goes_on = turns < MOST_TURNS and random.random() > 1 / MEAN_TURNS
        conversations[at] = (pieces, turns + 1) if goes_on else (begin(), 0)
        time_s += random.expovariate(1)
    return rows
