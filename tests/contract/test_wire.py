import numpy as np
import pytest

from kvplane.common.errors import MalformedError
from kvplane.contract import schema, wire
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.v1 import decision_pb2
from support.snapshots import decoding, snapshot, waiting

STATE = snapshot(decoding(11, leaf=0), waiting(12, computed=8, leaf=0), kv_blocks=9, runs=[(-1, 2)])


def cells(*values):
    return np.array(values, "<i8").tobytes()


def test_a_snapshot_survives_the_wire():
    decoded = wire.decode_snapshot(wire.encode_snapshot(STATE))
    assert (decoded.limits, decoded.footprint) == (STATE.limits, STATE.footprint)
    assert np.array_equal(decoded.requests, STATE.requests)
    assert np.array_equal(decoded.runs, STATE.runs)


@pytest.mark.parametrize(
    ("table", "field", "value", "complaint"),
    [
        ("requests", "known", cells(11), "one whole length"),
        ("requests", "known", cells(11, 12)[:-1], "one whole length"),
        ("requests", "number", b"", "one whole length"),
        ("requests", "number", cells(2, 1), "order of submission"),
        ("requests", "computed", cells(11, 8), "owed no tokens"),
        ("requests", "leaf", cells(0, 1), "run that is not there"),
        ("runs", "parent", cells(0), "before its parent"),
        ("runs", "blocks", cells(3), "do not add up"),
        ("limits", "block_size", 0, "block-size"),
        ("limits", "max_num_batched_tokens", 0, "max-num-batched-tokens"),
    ],
)
def test_a_malformed_snapshot_is_refused(table, field, value, complaint):
    message = wire.encode_snapshot(STATE)
    setattr(getattr(message, table), field, value)
    with pytest.raises(MalformedError, match=complaint):
        wire.decode_snapshot(message)


def test_the_frozen_columns_are_those_with_fields_of_their_own():
    messages = {
        "verdicts": decision_pb2.Plan,
        "requests": decision_pb2.Requests,
        "runs": decision_pb2.Runs,
        "backlog": decision_pb2.Backlog,
    }
    for table, message in messages.items():
        fields = [f.name for f in message.DESCRIPTOR.fields if f.type == f.TYPE_BYTES]
        assert tuple(fields) == schema.FROZEN[table]
        assert set(fields) <= set(schema.KNOWN[table])


def test_a_later_releases_columns_are_kept_and_change_no_plan():
    message = wire.encode_snapshot(STATE)
    message.requests.added["adapter"] = cells(3, 4)
    message.runs.added["remote"] = cells(1)
    decoded = wire.decode_snapshot(message)
    assert wire.encode_snapshot(decoded) == message

    answer = wire.encode_plan(decide(decoded, PolicySettings()))
    assert answer == wire.encode_plan(decide(STATE, PolicySettings()))
    answer.added["lookahead"] = cells(5, 0)
    assert wire.decode_plan(answer).unknown["lookahead"].tolist() == [5, 0]

    answer.added["lookahead"] = cells(5)
    with pytest.raises(MalformedError, match="one whole length"):
        wire.decode_plan(answer)
