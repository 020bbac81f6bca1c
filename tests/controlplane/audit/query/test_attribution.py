"""Over random runs, whoever a story names did hold that resource during that wait, and the times
add up. The oracle watches the engine's requests, blocks and batches at each step, and reads
nothing of the audit.
"""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import pytest

from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import POLICIES
from kvplane.controlplane.audit.query.story import stories
from kvplane.dataplane.engine.requests.request import Phase
from support import recording

NS = 1e-9
ROUNDING_S = 2e-5  # the audit's times are whole microseconds
LACKS = {"no_slot": "slots", "no_blocks": "blocks"}
LACKS |= dict.fromkeys(("no_budget", "prefill_interval", "no_slack", "paced"), "budget")
WAITS = {*LACKS, "behind", "beyond_window", "preempted"}


class State(NamedTuple):
    since_ns: int
    residents: set
    granted: set
    prefilling: set
    waiting: dict  # with the reason


class Watched(recording.RecordedWorld):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.states, self._live_at, self._waiting = [], {}, {}
        start = self.engine.start
        self.engine.start = lambda: self._watch(start())

    def __call__(self, snapshot):
        self._live_at[snapshot.step] = {request.number: request for request in self.live}
        return super().__call__(snapshot)

    def _watch(self, step):
        if step is None:
            return None
        if decision := step.turn.decision:
            live, rows = self._live_at[decision.snapshot.step], decision.plan.rows
            self._waiting = dict.fromkeys(live.values(), "beyond_window")
            numbers = decision.snapshot.requests.number
            for number, verdict, reason in zip(numbers, rows.verdict, rows.reason, strict=True):
                if verdict == Verdict.GRANTED:
                    del self._waiting[live[number]]
                else:
                    self._waiting[live[number]] = (
                        Reason(reason).name.lower() if reason else "preempted"
                    )
        holding = (Phase.RUNNING, Phase.FINISHING)
        state = State(
            since_ns=decision.at_ns if decision else step.began_ns,
            residents={each for each in self.live.unended.values() if each.phase in holding},
            granted=set(step.requests),
            prefilling={step.grants.requests[row] for row in step.grants.prefills},
            waiting=self._waiting,
        )
        self.states.append(state)
        return step

    def moments(self):
        """Each stretch of time in which nothing changed, in seconds, with those still live."""
        # An end in a turn that is not yet published is beyond what the audit can know.
        ends = {request: request.ended_ns for turn in self.turns for request in turn.ends}
        heard = [turn.step.started_ns + turn.step.duration_ns for turn in self.turns if turn.step]
        heard += (each.submission.arrived_ns for turn in self.turns for each in turn.arrivals)
        times = {state.since_ns for state in self.states} | {*ends.values()} | {max(heard)}
        for start, end in pairwise(sorted(times)):
            for state in [each for each in self.states if each.since_ns <= start][-1:]:
                live = {r for r in self.requests if ends.get(r, end) > start}
                waiting = {r: why for r, why in state.waiting.items() if r in live}
                sets = (each & live for each in state[1:4])
                yield (end - start) * NS, State(start, *sets, waiting)


class Truth:
    """Of one request. The keys are a resource, or a resource and a holder's id."""

    def __init__(self, request, moments):
        self.waited, self.held, self.slot_shares = Counter(), Counter(), Counter()
        self.queued_beside, self.prefilled = set(), set()
        for seconds, state in moments:
            after = state.since_ns + seconds / NS > request.submission.arrived_ns
            if after and state.since_ns < (request.ended_ns or 2**63):
                self.prefilled |= {each.id for each in state.prefilling - {request}}
            if request not in state.waiting:
                continue
            queue = {r: why for r, why in state.waiting.items() if r not in state.residents}
            heads = [why for why in queue.values() if why in LACKS]
            own = state.waiting[request]
            resource = LACKS.get(own) or (LACKS[heads[0]] if len(heads) == 1 else "room")
            holders = (state.granted if resource == "budget" else state.residents) - {request}
            self.waited[resource] += seconds
            for holder in holders:
                self.held[resource, holder.id] += seconds
                self.slot_shares[resource, holder.id] += seconds / len(holders)
            if own in ("behind", "beyond_window"):
                self.queued_beside |= {each.id for each in (*queue, *state.prefilling)}


def check(story, truth, tenant_of, seen):
    waited = Counter()
    for wait in story["waits"]:
        resource = wait["resource"]
        waited[resource] += wait["seconds"]
        for kind in ("requests", "tenants"):
            shares = sum(each["seconds"] for each in wait[kind]) + wait[f"other_{kind}_s"]
            assert shares + wait["unattributed_s"] == pytest.approx(wait["seconds"], abs=1e-8)
        by_tenant = Counter()
        for each in wait["requests"]:
            assert each["tenant"] == tenant_of[each["id"]]
            by_tenant[each["tenant"]] += each["seconds"]
            seen[resource] += 1
            if resource == "prefill":
                assert each["id"] in truth.prefilled
                continue
            assert truth.held[resource, each["id"]] > 0
            assert each["seconds"] <= truth.held[resource, each["id"]] + ROUNDING_S
            if resource in ("slots", "room"):
                exact = truth.slot_shares[resource, each["id"]]
                assert each["seconds"] == pytest.approx(exact, abs=ROUNDING_S)
        if not wait["other_requests_s"]:
            told = {each["tenant"]: each["seconds"] for each in wait["tenants"]}
            assert told == pytest.approx(dict(by_tenant))
        if resource != "prefill":  # no time goes to nobody while somebody held it
            anyone = sum(s for (held, _), s in truth.slot_shares.items() if held == resource)
            assert wait["unattributed_s"] <= truth.waited[resource] - anyone + ROUNDING_S
    split = defaultdict(float, {piece["part"]: piece["seconds"] for piece in story["split"]})
    assert waited.pop("prefill", 0) == pytest.approx(split["neighbour_prefill"], abs=ROUNDING_S)
    assert waited.total() == pytest.approx(sum(split[part] for part in WAITS), abs=ROUNDING_S)
    for resource in {*waited, *truth.waited}:
        assert waited[resource] == pytest.approx(truth.waited[resource], abs=ROUNDING_S)
    beside = Counter(tenant_of[name] for name in truth.queued_beside - {story["id"]})
    assert all(each["requests"] <= beside[each["tenant"]] for each in story["ahead"])
    named = set(re.findall(r"\d+/\d+", " ".join([story["answer"], *story["notes"]])))
    evictors = {event.get("beneficiary") for event in story["events"]}
    holders = {name for _, name in truth.held}
    assert named <= {story["id"], *holders, *evictors, *truth.prefilled, *truth.queued_beside}


def check_runs(seeds, spool, db_url, database, command):
    seen, everyone = Counter(), []
    for seed in seeds:
        print("seed", seed)
        policy, asks_ahead = POLICIES[seed % 3], seed % 2 == 1
        bridge = 2 * (seed % 8 == 1)
        world = recording.busy(
            spool, seed, policy, asks_ahead, bridge, kind=Watched, drains=seed % 5 < 2
        )
        world.ship(db_url, seal=False)
        moments = list(world.moments())
        tenant_of = {request.id: request.submission.tenant for request in world.requests}
        recorded = {r for turn in world.turns for r in (*turn.arrivals, *turn.ends)}
        for request in filter(recorded.__contains__, world.requests):
            [story] = stories(database, request.id)
            check(story, Truth(request, moments), tenant_of, seen)
            everyone.append(story)
            seen.update([story["outcome"], *(piece["part"] for piece in story["split"])])
        seen += world.totals()
        seen["slot_s"] += sum(seconds * len(state.residents) for seconds, state in moments)
    rows = command("requests", "--group-by", "tenant", "--json")
    assert sum(row["slot_s"] for row in rows) == pytest.approx(seen["slot_s"], rel=1e-3)
    for row in rows:
        own = [wait for s in everyone if s["tenant"] == row["tenant"] for wait in s["waits"]]
        waited_s = sum(wait["seconds"] for wait in own if wait["resource"] != "prefill")
        assert row["waited_s"] == pytest.approx(waited_s, rel=1e-3)
    return seen


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_whoever_is_named_held_it_and_the_times_add_up(spool, db_url, database, command):
    seen = check_runs(range(3, 4), spool, db_url, database, command)
    assert seen["slots"] + seen["blocks"] > 0


@pytest.mark.system
def test_so_it_is_in_many_runs_that_cover_every_kind_of_wait(spool, db_url, database, command):
    seen = check_runs(range(12 if database.is_sqlite else 2), spool, db_url, database, command)
    if database.is_sqlite:
        kinds = "slots blocks budget room prefill behind beyond_window no_budget prefill_interval"
        kinds += " preemptions swaps cached_tokens aborted expired shed unfinished overlapped"
        assert [kind for kind in kinds.split() if not seen[kind]] == []
