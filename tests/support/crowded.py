"""Random snapshots of small nodes that draft and take images, with everything in short supply."""

from dataclasses import replace

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import PolicySettings, ServiceClass
from support.snapshots import Row, snapshot

MS = 1_000_000
NOW = 1_000_000 * MS
LONGEST_SPAN = 12
LONGEST_REQUEST = 60
CLASSES = (
    ServiceClass("quick", 0, ttft_ns=100 * MS, tpot_ns=25 * MS),
    ServiceClass("steady", 1, ttft_ns=400 * MS, tpot_ns=100 * MS),
)
_COST = StepCost(
    floor_ps=8000 * MS,
    token_ps=1000 * MS,
    sample_ps=100 * MS,
    context_ps=5 * MS,
    pair_ps=MS,
    drafting_ps=500 * MS,
    encode_ps=1500 * MS,
)
_COSTS = (
    StepCost(),
    _COST,
    replace(_COST, draft_pass_ps=900 * MS, draft_token_ps=200 * MS, encode_ps=6000 * MS),
    replace(_COST, floor_ps=30_000 * MS, expert_permille=150, encode_ps=0),
)


def any_case(rng, policy):
    """A snapshot, and settings to decide it by."""
    images = [(rng.randint(2, LONGEST_SPAN), image, rng.random() < 0.25) for image in range(6)]
    streams = rng.choice([0, 0.4, 0.7, 1])
    rows = [
        _stream(rng) if rng.random() < streams else _prompt(rng, images)
        for _ in range(rng.randint(1, 7))
    ]
    footprint = Footprint(4, rng.choice([(0,), (0, 8)]))
    budget = rng.choice([LONGEST_SPAN, 20, 64])
    held = sum(footprint.held(row.computed) for row in rows if not row.waits)
    kv_blocks = max(held + rng.choice([0, 3, 12, 300]), footprint.blocks(LONGEST_REQUEST, budget))
    state = snapshot(
        *rows,
        kv_blocks=kv_blocks,
        slots=max(1, sum(not row.waits for row in rows) + rng.choice([0, 1, 8, 30])),
        budget=budget,
        step=rng.choice([1, 2, 256]),
        windows=footprint.windows,
        now_ns=NOW,
        cost=rng.choice(_COSTS),
        num_speculative_tokens=8,
        encoder_budget=rng.choice([LONGEST_SPAN, 40]),
        encoder_cache=rng.choice([LONGEST_SPAN, 20, 100]),
        whole_spans=rng.random() < 0.5,
    )
    settings = PolicySettings(
        policy,
        long_prefill_token_threshold=rng.choice([0, 0, 3, 10]),
        prefill_schedule_interval=rng.choice([1, 1, 1, 2]),
        scheduler_reserve_full_isl=rng.random() < 0.5,
        classes=CLASSES,
    )
    return state, settings


def _stream(rng):
    own = rng.choice(CLASSES)
    known = rng.randint(8, LONGEST_REQUEST)
    outputs = rng.randrange(1, known)
    began_ns = NOW - int(own.tpot_ns * outputs * rng.choice([0.3, 0.9, 0.98, 1.05, 4]))
    return Row(
        known,
        computed=known - 1,
        prompt=known - outputs,
        priority=own.priority,
        arrived_ns=began_ns - MS,
        first_token_ns=began_ns,
        draft_room=rng.choice([0, 2, 40, 4000]),
        acceptance=rng.choice([0, 300, 600, 800, 950, 1000]),
        draft_misses=rng.choice([0, 0, 0, 500, 1000]),
        draft_lag=rng.choice([0, 1, 50, 3000]),
    )


def _prompt(rng, images):
    own = rng.choice(CLASSES)
    known = rng.randint(LONGEST_SPAN, LONGEST_REQUEST)
    spans = []
    end = 0
    for length, image, encoded in rng.choices(images, k=rng.randint(0, 4)):
        start = end + rng.choice([0, 0, 1, 6])
        if start + length <= known:
            spans.append((start, length, image, encoded))
            end = start + length
    computed = rng.choice([0, rng.randrange(known), *(span[0] for span in spans)])
    return Row(
        known,
        computed,
        priority=own.priority,
        waits=not computed,
        arrived_ns=NOW - int(own.ttft_ns * rng.choice([0.1, 1, 4, 21]) * rng.random()),
        spans=[span for span in spans if span[0] + span[1] > computed],
    )
