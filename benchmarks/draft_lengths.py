"""Do the chosen draft lengths keep up with the best fixed length? Simulated, on the real engine.

    python benchmarks/draft_lengths.py [--nodes gpu] [--drafters ngram] [--policy slo] [--seed 3]

So many clients each send a request as soon as their last has ended. A cell is the output tokens a
second with the policy's lengths, over those with the best fixed length for that cell, which is in
brackets. The policy is told neither the acceptance nor the costs: the engine measures both.
"""

import argparse
import random
import sys
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from tables import table

from kvplane.contract.cost import StepCost
from kvplane.contract.plan import Plan
from kvplane.contract.settings import POLICIES, Limits, PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy import decide
from kvplane.controlplane.policy.lease import lease
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.scheduler_client.decider import Decide, InProcess
from kvplane.tools.simulator.cost_file import DEFAULT_COST
from kvplane.tools.simulator.simulated_model import STOP_TOKENS, TimedModel, stopping_at
from kvplane.tools.simulator.simulator import SimulatedNode, Stepper, new_engine

TARGET = 0.97
CEILING = 8
PROMPTS = (200, 1000)
OUTPUTS = (50, 300)
ACCEPTANCES = ((0.4,), (0.7,), (0.92,), (0.2, 0.8))  # each request has one of a row's
NGRAM_MISSES = 0.5
US = 10**6


class Machine(NamedTuple):
    cost: StepCost
    slots: int
    clients: tuple[int, ...]  # the last are more than the slots


MACHINES = {
    # The simulator's own node: 8B parameters on an H100. Arithmetic takes over at 196 tokens.
    "gpu": Machine(DEFAULT_COST, slots=128, clients=(1, 8, 48, 144)),
    # Arithmetic takes over at 9 tokens.
    "cpu": Machine(
        StepCost(
            base_ps=1000 * US,
            floor_ps=50_000 * US,
            floor_token_ps=1500 * US,
            token_ps=7000 * US,
            sample_ps=400 * US,
            context_ps=4 * US,
            pair_ps=US,
        ),
        slots=16,
        clients=(1, 3, 6, 20),
    ),
}


class Case(NamedTuple):
    machine: str
    drafter: str
    acceptances: tuple[float, ...]
    clients: int
    policy: str = "priority"
    seed: int = 2
    requests: int = 12  # that are timed, or as many as the clients if those are more


def node_for(case: Case) -> SimulatedNode:
    machine = MACHINES[case.machine]
    cost = machine.cost
    # A step that drafts loses its overlap. A draft model is a tenth of the size.
    cost = replace(cost, drafting_ps=cost.base_ps // 2, draft_token_ps=US)
    if case.drafter == "draft_model":
        cost = replace(cost, draft_pass_ps=cost.floor_ps // 10, draft_token_ps=cost.token_ps // 10)
    return SimulatedNode(
        policy=PolicySettings(case.policy),
        limits=Limits(20_000, machine.slots, 2048, machine.slots, num_speculative_tokens=CEILING),
        block_size=16,
        max_model_len=PROMPTS[1] + OUTPUTS[1],
        prefix_caching=False,
        cost=cost,
        drafter_keeps_kv=case.drafter == "draft_model",
        draft_acceptance=case.acceptances,
        draft_misses=NGRAM_MISSES if case.drafter == "ngram" else 0,
    )


def decide_fixed(length: int, snapshot: Snapshot, settings: PolicySettings) -> Plan:
    """Every decode drafts `length` tokens, as far as the budget goes. The pool is ample."""
    plain = replace(snapshot, limits=replace(snapshot.limits, num_speculative_tokens=0))
    plan = decide(plain, settings)
    rows = plan.rows
    granted = rows.tokens > 0
    wanted = np.minimum(snapshot.requests.draft_room, length) * (granted & snapshot.decodes)
    budget = snapshot.limits.draft_budget(int(rows.tokens.sum()))
    rows.draft[:] = np.clip(budget - (wanted.cumsum() - wanted), 0, wanted)
    most_steps = 1 if (granted & ~snapshot.decodes).any() else settings.max_lease_steps
    return replace(plan, lease=lease(snapshot, settings, rows, most_steps))


def throughput(case: Case, policy: Decide) -> float:
    """Tokens a second, once as many requests have ended as there are clients."""
    node = node_for(case)
    model = TimedModel(node.cost, node.block_size)
    engine = new_engine(node, model, InProcess(policy, node.policy))
    stepper = Stepper(engine)
    chance = random.Random(case.seed)
    sent = []
    marks = []
    ended = 0
    for until in (case.clients, case.clients + max(case.requests, case.clients)):
        while ended < until:
            while len(sent) - ended < case.clients:
                sent.append(engine.requests.submit(_request(len(sent), chance, model.now_ns)))
            ended += sum(len(turn.ends) for turn in stepper.step())
        outputs = sum(request.output_tokens for request in sent)
        prompts = sum(request.prompt_tokens for request in sent if request.output_tokens)
        marks.append((outputs, prompts, model.now_ns))
    tokens, prefilled, time_ns = np.diff(marks, axis=0)[0]
    # The window cuts requests in two. Its output is charged the mean share of prefill, and not the
    # prefill that happens to fall into it.
    time_ns += (tokens * sum(PROMPTS) / sum(OUTPUTS) - prefilled) * node.cost.token_ps / 1000
    return float(tokens / time_ns * 1e9)


def _request(number: int, chance: random.Random, now_ns: int) -> Submission:
    prompt = chance.randint(*PROMPTS)
    return Submission(
        id=str(number),
        prompt=bytes(4 * prompt),
        max_tokens=OUTPUTS[1],
        arrived_ns=now_ns,
        sampling=stopping_at(prompt + chance.randint(*OUTPUTS)),
        stop_token_ids=STOP_TOKENS,
        priority=1,
    )


@cache
def fixed_throughput(case: Case, length: int) -> float:
    return throughput(case, partial(decide_fixed, length))


def best_fixed(case: Case, start: int = 0) -> tuple[int, float]:
    """Beyond 0, throughput has one peak over the lengths, so this climbs to it."""
    speed = partial(fixed_throughput, case)
    length = max(1, start)
    for step in (-1, 1):
        while 1 <= length + step <= CEILING and speed(length + step) > speed(length):
            length += step
    off = fixed_throughput(case._replace(drafter="ngram", acceptances=(0,)), 0)
    return (length, speed(length)) if speed(length) > off else (0, off)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    drafters = ["ngram", "draft_model"]
    parser.add_argument("--nodes", nargs="+", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--drafters", nargs="+", choices=drafters, default=drafters)
    parser.add_argument("--policy", choices=POLICIES, default="priority")
    parser.add_argument("--seed", type=int, default=Case._field_defaults["seed"])
    args = parser.parse_args()
    ratios = []
    for machine in args.nodes:
        loads = MACHINES[machine].clients
        rows = []
        for drafter in args.drafters:
            for acceptances in ACCEPTANCES:
                rows.append([drafter, " or ".join(map(str, acceptances))])
                length = round(CEILING * max(acceptances))
                for clients in loads:
                    case = Case(machine, drafter, acceptances, clients, args.policy, args.seed)
                    length, best = best_fixed(case, start=length)
                    ratios.append(throughput(case, decide) / best)
                    rows[-1].append(f"{ratios[-1]:.3f} ({length})")
        print(table([machine, "Acceptance", *map(str, loads)], rows), end="\n\n", flush=True)
    print(f"Least {min(ratios):.3f}, median {np.median(ratios):.3f}, most {max(ratios):.3f}")
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
