"""How busy an engine is, in the few numbers that placement needs."""

import msgspec

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits


class Owed(msgspec.Struct, frozen=True, array_like=True):
    """The requests of one class that are owed prefill. `Queues` of contract/fleet.py has these."""

    priority: int
    requests: int
    known_tokens: int
    owed_tokens: int  # encoding counts as the tokens that take as long
    pairs: int
    waiting: int
    blocks: int


class Load(msgspec.Struct, frozen=True, array_like=True):
    serial: int  # higher in each later one
    limits: Limits
    footprint: Footprint
    prefix_caching: bool
    cost: StepCost  # all 0 until enough steps are measured
    free_blocks: int
    running: int = 0
    streams: int = 0
    context_tokens: int = 0
    queues: tuple[Owed, ...] = ()
