"""A real node and a real scheduler go on after a peer has broken the contract."""

from contextlib import closing
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from kvplane.common.access import HEALTH_CHECK, Access, open_channel
from kvplane.contract import wire
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.service import SchedulerServer
from kvplane.v1 import decision_pb2
from support.guarded import complete, start_node
from support.processes import eventually, story
from support.schedulers import Moody
from support.snapshots import decoding, snapshot, waiting

SOUND = snapshot(decoding(5), decoding(6), waiting(3), kv_blocks=9)


def changed(table, field, value):
    message = wire.encode_snapshot(SOUND)
    cells = np.array(value, "<i8").tobytes() if isinstance(value, list) else value
    setattr(getattr(message, table), field, cells)
    return message.SerializeToString()


def test_a_bad_snapshot_ends_its_own_stream_and_no_other(tmp_path):
    too_many = snapshot(*[waiting(1)] * (wire.MAX_ROWS + 1), kv_blocks=9)
    bad = {
        "a scheduler takes 65536": wire.encode_snapshot(too_many).SerializeToString(),
        "larger than max": bytes(wire.MAX_MESSAGE_BYTES + 1),
        "unsound": b"\xff\xff",
        "count of tokens": changed("requests", "private_blocks", [1, 2, -1]),
        "more residents than slots": changed("limits", "max_num_seqs", 1),
        "cost is out of range": changed("cost", "floor_ps", 2**63 - 1),
        "more than all the experts": changed("cost", "expert_permille", 1001),
    }
    with closing(Database(f"sqlite:///{tmp_path}/audit.db", create=True)) as database:
        server = SchedulerServer("127.0.0.1", 0, PolicySettings(), database)
        with open_channel(server.address, Access(), [("grpc.enable_http_proxy", 0)]) as channel:
            decide, asked = channel.stream_stream("/kvplane.v1.Scheduler/Decide"), SimpleQueue()
            plans = decide(iter(asked.get, None))
            for complaint, message in bad.items():
                with pytest.raises(grpc.RpcError, match=complaint):
                    list(decide(iter([message])))
                asked.put(wire.encode_snapshot(SOUND).SerializeToString())
                plan = wire.decode_plan(decision_pb2.Plan.FromString(next(plans)))
                assert plan.rows.tokens.tolist() == [1, 1, 3]
            asked.put(None)
        server.stop()


def test_a_health_check_with_no_token_cannot_hold_a_call_open(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/audit.db", create=True)) as database:
        server = SchedulerServer("127.0.0.1", 0, PolicySettings(), database, Access(token="hush"))
        withheld = SimpleQueue()
        with open_channel(server.address, Access(), [("grpc.enable_http_proxy", 0)]) as channel:
            check = channel.stream_unary(HEALTH_CHECK, None, HealthCheckResponse.FromString)
            answer = check.future(iter(withheld.get, None), timeout=20).result()
            withheld.put(None)
        server.stop()
    assert answer.status == answer.SERVING


@pytest.mark.system
def test_a_node_gives_the_same_tokens_whatever_plan_comes(processes, tiny_model):
    with closing(Moody()) as scheduler:
        node = start_node(processes, tiny_model, "--scheduler", scheduler.address, command="node")
        node.connected()

        def tokens():
            answer = complete(node, False, max_tokens=8, temperature=0, return_token_ids=True)
            return answer.json()["choices"][0]["token_ids"]

        undisturbed = tokens()
        for count, (field, value, complaint) in enumerate(
            [
                ("tokens", np.array([10**6], "<i8").tobytes(), "no sound verdict"),
                ("verdict", b"\x01", "one whole length"),
                ("lease", 2**40, "lease of"),
            ],
            2,
        ):
            # A greeting has no rows, and must pass for the node to return.
            scheduler.edit = lambda plan, f=field, v=value: plan.verdict and setattr(plan, f, v)
            assert tokens() == undisturbed
            node.wait_for(f"Deciding in process.*{complaint}")
            eventually(lambda count=count: node.log.count("decides, by") == count)


@pytest.mark.system
def test_a_node_with_the_wrong_token_serves_and_says_why_it_has_no_scheduler(
    processes, tiny_model, tmp_path
):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.write_text("hush-right")
    ours.write_text("hush-wrong")
    scheduler = processes.scheduler("--scheduler-token-file", theirs)
    flags = "--scheduler", scheduler.address, "--scheduler-token-file", ours
    node = start_node(processes, tiny_model, *flags, command="node")
    node.wait_for("UNAUTHENTICATED.*--scheduler-token-file")
    request_id = complete(node, False).json()["id"]
    ours.write_text("hush-right")
    node.wait_for("decides, by")
    assert story(processes.db, request_id)["outcome"] == "length"
    assert "hush" not in node.log + scheduler.log
