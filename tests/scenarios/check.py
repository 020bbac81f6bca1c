#!/usr/bin/env python3
"""Judge `kvplane scenario` transcripts, sharing no code with the scheduler.

Usage: check.py SCENARIO.json...    (KVPLANE names the command; default: kvplane)
docs/scheduling.md has both formats. Prefix sharing, windows, swap and the encoder's cache are not
modelled.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]


@dataclass
class Request:
    spec: Json
    rank: tuple[int, int, int]
    in_cache: int = 0
    generated: int = 0
    computed: int = 0
    preemptions: int = 0
    first_token_step: int | None = None
    end_step: int | None = None
    end_reason: str | None = None

    @property
    def owed(self) -> int:
        return self.spec["prompt_tokens"] + self.generated - self.in_cache

    @property
    def output_tokens(self) -> int:
        return min(self.spec.get("stops_after", self.spec["max_tokens"]), self.spec["max_tokens"])

    @property
    def natural_end(self) -> str:
        return "stop" if self.spec.get("stops_after") == self.output_tokens else "length"


class Judge:
    def __init__(self, scenario: Json) -> None:
        self.settings = scenario["settings"]
        by_priority = self.settings["scheduling_policy"] == "priority"
        self.requests = {
            r["id"]: Request(r, (r.get("priority", 0) if by_priority else 0, r.get("step", 1), i))
            for i, r in enumerate(scenario["requests"])
        }
        self.lines: dict[int, Json] = {}

    def step(self, line: Json) -> Iterator[str]:
        step = line["step"]
        ended = line["ended"]
        for name, reason in ended.items():
            if self.requests[name].end_reason:
                yield f"{name} ends twice"
            self.requests[name].end_step = step
            self.requests[name].end_reason = reason
            if reason in ("refused", "aborted"):
                self.requests[name].in_cache = 0
        live = {
            name
            for name, r in self.requests.items()
            if r.spec.get("step", 1) <= step
            and (not r.end_reason or ended.get(name) in ("length", "stop"))
        }
        yield from self.verdicts(line, live)
        yield from self.evict(line)
        yield from self.run(line)

    def verdicts(self, line: Json, live: set[str]) -> Iterator[str]:
        judged = sorted([*line["granted"], *line["deferred"], *line["preempted"]])
        if judged != sorted(live):
            yield f"verdicts for {judged}, but live are {sorted(live)}"
        if live and not line["granted"]:
            yield "work is waiting and nothing runs"
        spare = self.settings["max_num_batched_tokens"] - sum(line["granted"].values())
        if spare < 0:
            yield "the token budget is exceeded"
        for name in line["deferred"]:
            r = self.requests[name]
            has_room = r.in_cache % self.settings["block_size"] != 0
            if spare > 0 and r.generated and r.owed == 1 and has_room:
                yield f"{name} could decode at no cost to anyone and is passed over"

    def evict(self, line: Json) -> Iterator[str]:
        for name, beneficiary in line["preempted"].items():
            victim = self.requests[name]
            if victim.rank <= self.requests[beneficiary].rank:
                yield f"{name} is evicted for {beneficiary}, which ranks no better"
            if beneficiary not in line["granted"]:
                yield f"{name} is evicted for {beneficiary}, which does not run"
            victim.in_cache = 0
            victim.preemptions += 1

    def run(self, line: Json) -> Iterator[str]:
        self.lines[line["step"]] = line
        for name, tokens in line["granted"].items():
            r = self.requests[name]
            if not 0 < tokens <= r.owed:
                yield f"{name} is granted {tokens} tokens and owed {r.owed}"
            r.in_cache += tokens
            r.computed += tokens
            for image in r.spec.get("images", []) if self.settings.get("whole_spans") else []:
                if 0 < r.in_cache - image["start"] < image["tokens"]:
                    yield f"{name}'s chunk ends inside an image"
            if r.owed == 0:
                r.generated += 1
                r.first_token_step = r.first_token_step or line["step"]
        state = self.settings.get("state_blocks", 0)
        residents = [r for r in self.requests.values() if r.in_cache]
        held = [state - (-r.in_cache // self.settings["block_size"]) for r in residents]
        if sum(held) > self.settings["kv_blocks"]:
            yield f"{sum(held)} blocks are held"
        if len(held) > self.settings["max_num_seqs"]:
            yield "more requests hold KV than max_num_seqs"
        for name in line["ended"]:
            self.requests[name].in_cache = 0

    def outcome(self, expect: Json) -> Iterator[str]:
        for name, r in self.requests.items():
            if r.end_reason is None:
                yield f"{name} never ends"
            elif (r.end_reason == "refused") != (name in expect.get("refused", [])):
                yield f"{name} ends as {r.end_reason}"
            elif r.end_reason == "aborted" and r.end_step != r.spec.get("abort_step"):
                yield f"{name} is aborted at step {r.end_step}"
            elif r.end_reason in ("length", "stop") and r.generated != r.output_tokens:
                yield f"{name} gets {r.generated} tokens, not {r.output_tokens}"
            elif r.end_reason in ("length", "stop") and r.end_reason != r.natural_end:
                yield f"{name} ends as {r.end_reason}, not {r.natural_end}"
        for field in ("first_token_step", "end_step", "preemptions", "computed"):
            for name, most in expect.get(f"max_{field}", {}).items():
                got = getattr(self.requests[name], field)
                if got is None or got > most:
                    yield f"{name}: {field} is {got}, at most {most} is right"
        for verdict in ("granted", "deferred", "preempted"):
            for step, right in expect.get(f"{verdict}_at", {}).items():
                if (got := self.lines.get(int(step), {}).get(verdict)) != right:
                    yield f"step {step} has {verdict} {got}, {right} is right"


def judged(scenario: Json, transcript: str) -> list[str]:
    """List what is wrong with the output of `kvplane scenario --json`."""
    judge = Judge(scenario)
    lines = map(json.loads, transcript.splitlines())
    found = [f"step {line['step']}: {fault}" for line in lines for fault in judge.step(line)]
    return found + list(judge.outcome(scenario.get("expect", {})))


def faults(path: Path) -> list[str]:
    """Run one scenario through the product and list what is wrong with its transcript."""
    command = [*shlex.split(os.environ.get("KVPLANE", "kvplane")), "scenario", str(path), "--json"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if run.returncode:
        return [f"exit {run.returncode}: {run.stderr.strip()[-200:]}"]
    return judged(json.loads(path.read_text()), run.stdout)


def main(paths: list[Path]) -> int:
    failed = 0
    for path in paths:
        if found := faults(path):
            failed += 1
            print(f"{path.stem}: {found[0]}")
    print(f"{len(paths) - failed} of {len(paths)} scenarios hold")
    return int(failed > 0 or not paths)


if __name__ == "__main__":
    sys.exit(main([Path(arg) for arg in sys.argv[1:]]))
