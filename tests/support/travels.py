"""The record of a request that changes its node twice, as the nodes and its router ship it."""

import time
from unittest import mock

from msgspec.structs import replace

from kvplane.contract.fleet import State
from kvplane.contract.settings import DEFAULT_CLASSES, PolicySettings
from kvplane.controlplane.placement import place
from kvplane.dataplane.engine.kv_copier import KvCopier
from kvplane.dataplane.protocol.messages import Ended
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.recorder import Recorder
from kvplane.dataplane.scheduler_client.placements import Placed
from support import placing, recording
from support.recording import RecordedWorld
from support.transfers import Transfer

PROMPT = [1, 2, 3, 1, 2]


def go_on(world, request, attempt):
    """As a router does. The worlds' clocks agree."""
    output = request.tokens[request.prompt_tokens :]
    world.now = max(world.now, request.first_token_ns) + 2 * recording.MS
    return world.submit(
        PROMPT,
        12,
        id="far",
        attempt=attempt,
        output=output.tobytes(),
        arrived_ns=request.submission.arrived_ns,
        first_token_ns=request.submission.first_token_ns or request.first_token_ns,
        admitted_ns=request.submission.admitted_ns or request.admitted_ns,
        resumed_ns=world.now,
    )


def of_nodes(folder):
    """`far` loses node a after 3 tokens, and is twice on b, where `near` waits for its slot."""
    shape = {"kv_blocks": 12, "max_num_seqs": 1, "turns_per_segment": 2}
    now_ns = time.time_ns()
    with mock.patch.object(recording, "time", mock.Mock(time_ns=lambda: now_ns)):
        a, b = (RecordedWorld(folder / name, node=name, **shape) for name in "ab")
    first = a.submit(PROMPT, 12, id="far")
    for _ in range(3):
        a.step()
    a.write("close_segment")
    second = go_on(b, first, 1)
    b.step()
    b.submit([3], 1, id="near")
    for _ in range(3):
        b.step()
    b.copier = KvCopier(b.live, b.model, 1 << 20)
    Transfer(second, b, b).advance()
    b.live.abort("far", Outcome.MOVED)
    b.step()
    assert go_on(b, second, 2).brought_tokens
    b.drain()
    b.write("seal")
    return recording.payloads(a.folder) + recording.payloads(b.folder)


def placed(fleet, flight, fallback=False, **how):
    snapshot, _ = fleet.view.question([fleet.view.ask([flight.next_attempt], **how)])
    return Placed(
        snapshot=snapshot,
        placement=place(snapshot, PolicySettings()),
        fallback=fallback,
        asked_ns=time.monotonic_ns(),
        latency_ns=0,
    )


def of_router(folder, observer=None):
    """`far` is placed, resumed and moved, and `unwanted` finds no node."""
    recorder = Recorder(recording.writer(folder, node="router").spool_writer)
    recorder.observers += filter(None, [observer])
    fleet = placing.Fleet("abc")
    far = Flight(replace(placing.request(3300), id="far"))
    fleet.cache("a", far.submission)
    recorder.note(placed(fleet, far, barred={"c"}), 0, far)
    fleet.view.remove("a")
    far.attempts = 1
    far.output.extend([1] * 3)
    recorder.note(placed(fleet, far, fallback=True, barred={"c"}), 0, far)
    fleet.view.set_open("c", False)
    far.attempts = 2
    recorder.note(placed(fleet, far, source="c", state=State.RUNNING), 0, far, moved=True)
    end(recorder, "unwanted", Outcome.SHED)
    recorder.close()
    return recording.payloads(folder)


def end(recorder, request_id, outcome, **flight):
    now_ns = time.monotonic_ns()
    submission = replace(placing.request(5), id=request_id, arrived_ns=now_ns - 10**9)
    ended = Ended(request_id, outcome, "No node.", ended_ns=now_ns)
    recorder.note_end(Flight(submission, **flight), ended, DEFAULT_CLASSES)
