"""Runs a scenario step by step, with no prefix cache, and tells what happened in each."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import LARGEST_SETTING
from kvplane.controlplane.plugins.deciding import decide
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.records.journal import Decision, Turn
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.scheduler_client.decider import Decide, InProcess
from kvplane.tools.simulator.scenario_file import Scenario, ScenarioImage, ScenarioRequest
from kvplane.tools.simulator.simulated_model import STOP_TOKENS, SimulatedModel, stopping_at
from kvplane.tools.simulator.simulator import Stepper


class Line(NamedTuple):
    step: int
    granted: dict[str, int]
    deferred: dict[str, str]
    preempted: dict[str, str]
    ended: dict[str, str]


def transcript(scenario: Scenario, policy: Decide = decide, step_ns: int = 0) -> Iterator[Line]:
    """The clock stands still, unless each step takes `step_ns`."""
    limits = scenario.limits
    footprint = scenario.footprint
    ledger = Ledger(footprint, limits.kv_blocks, prefix_caching=False)
    # With windows alone there is no longest request.
    longest = max(LARGEST_SETTING, limits.kv_blocks * footprint.block_size)
    max_model_len = footprint.most_tokens(limits.kv_blocks, limits.max_num_batched_tokens, longest)
    model = SimulatedModel()
    decider = InProcess(policy, scenario.policy)
    now_ns = 0
    engine = Engine(
        model, ledger, limits, decider, max_model_len=max_model_len, clock=lambda: now_ns
    )
    agenda: dict[int, list[ScenarioRequest]] = defaultdict(list)
    for request in scenario.requests:
        for step in {request.step, request.abort_step or request.step}:
            agenda[step].append(request)

    stepper = Stepper(engine)
    decision = None
    while agenda or engine.requests:
        if not engine.requests:
            engine.skip_to(min(agenda))
        step = engine.next_step
        now_ns = step * step_ns
        for request in agenda.pop(step, ()):
            if request.step == step:
                engine.requests.submit(_submission(request, now_ns))
            if request.abort_step == step:
                engine.requests.abort(str(request.id))
        names = {request.number: request.id for request in engine.requests}
        if turns := stepper.step():
            decision = turns[-1].decision or decision
            yield _line(step, turns, decision if turns[-1].step else None, names)


def _submission(request: ScenarioRequest, arrived_ns: int) -> Submission:
    length = request.stops_after and request.prompt_tokens + request.stops_after
    return Submission(
        id=str(request.id),
        prompt=bytes(4 * request.prompt_tokens),
        max_tokens=request.max_tokens,
        arrived_ns=arrived_ns,
        sampling=stopping_at(length),
        stop_token_ids=STOP_TOKENS,
        priority=request.priority,
        images=tuple(_span(request, image) for image in request.images),
    )


def _span(request: ScenarioRequest, image: ScenarioImage) -> ImageSpan:
    name = (request.id, image.start) if image.image is None else str(image.image)
    digest = hashlib.sha256(ascii((name, image.tokens)).encode()).digest()
    return ImageSpan(start=image.start, length=image.tokens, digest=digest, inputs={})


def _line(step: int, turns: list[Turn], decision: Decision | None, names: dict[int, str]) -> Line:
    ended = {request.id: str(request.outcome) for turn in turns for request in turn.ends}
    line = Line(step=step, granted={}, deferred={}, preempted={}, ended=ended)
    if decision is None:
        return line
    rows = decision.plan.rows
    for number, name in names.items():
        if (row := decision.snapshot.row_of(number)) is None:
            line.deferred[name] = Reason.BEYOND_WINDOW.name.lower()
        elif rows.verdict[row] == Verdict.GRANTED:
            line.granted[name] = int(rows.tokens[row]) if turns[-1].decision else 1
        elif rows.verdict[row] == Verdict.PREEMPTED:
            line.preempted[name] = names[rows.other[row]]
        else:
            line.deferred[name] = Reason(rows.reason[row]).name.lower()
    return line
