"""The router's client of `Place`, against the real service and against ones that go wrong."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import numpy as np
import pytest

from kvplane.contract import fleet_wire
from kvplane.contract.settings import DEFAULT_CLASSES, PolicySettings
from kvplane.controlplane.placement import place
from kvplane.dataplane.scheduler_client.placements import Placements
from kvplane.dataplane.scheduler_client.replicas import Replicas, scheduler_channel
from kvplane.v1 import scheduler_pb2_grpc
from support import auditing, placing
from support.processes import eventually


@pytest.fixture(scope="module")
def snapshot():
    """Two requests, of which `b` caches the first."""
    fleet = placing.Fleet()
    cached = placing.request(3300)
    fleet.cache("b", cached)
    return fleet.view.question([fleet.view.ask([r]) for r in (cached, placing.request())]).snapshot


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with auditing.scheduler(f"sqlite:///{tmp_path_factory.mktemp('db')}/audit.db") as client:
        yield client


@contextmanager
def serving(**methods):
    server = grpc.server(ThreadPoolExecutor(4))
    servicer = type("Servicer", (), {"Decide": None, "Record": None, **methods})()
    if methods:
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(0)


def client(address, timeout_s=60):
    return closing(Placements(place, Replicas(address), timeout_s))


def placed_on_b(placements, snapshot):
    placed = asyncio.run(placements.place(snapshot, DEFAULT_CLASSES))
    assert snapshot.node_names[placed.placement.rows.node[0]] == "b"
    return placed


def rightly(message):
    return fleet_wire.encode_placement(place(fleet_wire.decode_snapshot(message), PolicySettings()))


def column(*cells):
    return np.array(cells, "<i8").tobytes()


def test_a_scheduler_places_as_the_router_would(scheduler, snapshot):
    before = scheduler.metric("placements_total")
    with client(scheduler.address) as placements:
        eventually(lambda: placements.address)
        placed = placed_on_b(placements, snapshot)
    assert not placed.fallback
    assert np.array_equal(placed.placement.rows, place(snapshot, PolicySettings()).rows)
    assert scheduler.metric("placements_total") == before + 2


def test_an_older_scheduler_is_a_lost_one(snapshot, caplog):
    with serving() as address, client(address) as placements:
        eventually(lambda: "has no Place. Upgrade it" in caplog.text)
        assert placed_on_b(placements, snapshot).fallback


@pytest.mark.parametrize("fault", ["hangs", "sheds", "names no node", "leaves out a row"])
def test_a_bad_answer_is_replaced_and_another_replica_takes_over(fault, snapshot):
    over = threading.Event()
    bad = []

    def answer(self, message):
        given = rightly(message)
        if message.node_names and bad in ([], [self]):  # the first to be asked
            bad[:] = [self]
            if fault == "hangs":
                over.wait()
            nodes = {"sheds": (-1, -1), "names no node": (0, 9)}.get(fault, (0,))
            given.choices.columns["node"] = column(*nodes)
        return given

    def answers(self, messages, context):
        return (answer(self, message) for message in messages)

    with ExitStack() as stack:
        names = ",".join(stack.enter_context(serving(Place=answers)) for _ in range(2))
        stack.callback(over.set)
        placements = stack.enter_context(client(names, 0.2 if fault == "hangs" else 60))
        eventually(lambda: placed_on_b(placements, snapshot).fallback and bad)
        eventually(lambda: not placed_on_b(placements, snapshot).fallback)


def test_columns_go_by_name(snapshot):
    message = fleet_wire.encode_snapshot(snapshot)
    del message.tables["candidates"].columns["draw"]
    message.tables["nodes"].columns["watts"] = column(300, 700)
    message.tables["racks"].columns["node"] = column(1)
    decoded = fleet_wire.decode_snapshot(message)
    assert decoded.candidates.draw.tolist() == [0] * 4
    again = fleet_wire.encode_snapshot(decoded)
    assert [again.tables[name] for name in ("nodes", "racks")] == [
        message.tables[name] for name in ("nodes", "racks")
    ]


@pytest.mark.parametrize(
    ("table", "name", "cells", "fault"),
    [
        ("requests", "twin", column(-1), "one whole length"),
        ("requests", "twin", column(-1, 1), "before its twin"),
        ("requests", "state", column(0, 2), "source does not fit"),
        ("requests", "source", column(-1, 0), "source does not fit"),
        ("candidates", "node", column(0, 1, 0, 2), "a node that is not there"),
        ("candidates", "request", column(0, 0, 1, -1), "a request that is not there"),
        ("nodes", "kv_blocks", column(0, 1), "nodes.kv_blocks cannot be 0"),
        ("nodes", "streams", column(0, -1), "nodes.streams cannot be -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_snapshot_is_refused(table, name, cells, fault, scheduler, snapshot):
    message = fleet_wire.encode_snapshot(snapshot)
    message.tables[table].columns[name] = cells
    with scheduler_channel(scheduler.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(scheduler_pb2_grpc.SchedulerStub(channel).Place(iter([message]), 60))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert fault in refusal.value.details()
