"""What steps drafted and encoded: recorded, verified, told and replayed."""

import json
import shutil
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import sqlalchemy as sa

from kvplane.contract.plan import Reason
from kvplane.contract.record.drafts import Draft
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store import projection
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.pruning import prune
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.dataplane.runner.interface import StepOutput
from kvplane.tools.simulator.recorded_drafts import Tally
from kvplane.tools.simulator.simulated_drafter import Chances
from kvplane.tools.timeline.lanes import lanes
from support import auditing, recording
from support.recording import DRAFT_NS, RecordedWorld
from support.world import MS, Guesser, picture

on_sqlite = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """`slow` waits while `first`'s two images are encoded. `again` has one of them."""
    world = RecordedWorld(
        tmp_path_factory.mktemp("spool"),
        kv_blocks=60,
        max_num_batched_tokens=16,
        drafter=Guesser("+1-"),
        encoder_budget=4,
        encoder_cache=16,
    )
    world.submit([0] * 9, 1, id="first", images=(picture(0, 4, 1), picture(4, 4, 2)))
    prepared = {"arrived_ns": world.now - 3 * MS, "prepared_ns": {"images": 2 * MS}}
    world.submit([0] * 5, 1, id="slow", images=(picture(0, 4, 3),), **prepared)
    world.drain()
    world.submit([1] * 5, 1, id="again", images=(picture(1, 4, 1),))
    world.drain()
    world.submit([2] * 3, 30, id="guessed")
    world.drain()
    world.write("seal")
    return world


@pytest.fixture
def stored(world, database):
    for payload in recording.payloads(world.folder):
        store(database, payload)


def split(story):
    return {piece["part"]: round(piece["seconds"] * 1e9) for piece in story["split"]}


def test_explain_and_the_list_have_the_drafts(stored, world, command):
    drafts = [each for turn in world.turns for each in turn.drafts]
    drafted = sum(each.drafted for each in drafts)
    accepted = sum(each.accepted for each in drafts)
    assert 0 < accepted < drafted
    [story] = command("explain", "guessed", "--json")
    listed = {row["id"]: row for row in command("requests", "--json")}
    for told in (story, listed["guessed"]):
        assert (told["drafted_tokens"], told["accepted_tokens"]) == (drafted, accepted)
    assert split(story)["drafting"] == len(drafts) * DRAFT_NS
    assert f"{drafted} tokens drafted, {accepted} accepted" in command("explain", "guessed")
    assert "drafted  accepted  image" in command("requests")


def test_a_wait_for_the_encoder_has_its_numbers_its_cause_and_its_cure(stored, command):
    [story] = command("explain", "slow", "--json")
    wait = story["events"][0]
    assert (wait["reason"], wait["needed"], wait["available"]) == ("no_encoder_budget", 4, 0)
    assert story["answer"].startswith("waited 12.2 ms for the image encoder")
    assert [split(story)[part] for part in ("images", "encoding")] == [2 * MS, 4 * MS]
    [cause] = (each for each in story["waits"] if each["resource"] == "encoder")
    assert [(each["id"], each["seconds"]) for each in cause["requests"]] == [
        ("first", pytest.approx(cause["seconds"], abs=1e-5))
    ]
    assert "--request slow --max-num-encoder-input-tokens N" in story["notes"][-1]
    [cured] = command("replay", "--request", "slow", "--max-num-encoder-input-tokens", 12, "--json")
    [epoch] = cured["epochs"]
    assert (epoch["changes"]["encoder_budget"], epoch["differs_at_step"]) == ([4, 12], 1)
    # Simulated, it comes first and so runs alone, once its image is decoded.
    assert cured["control"]["request"]["ttft_s"] == pytest.approx(0.002 + 0.00625)
    [again] = command("explain", "again", "--json")
    assert (again["image_spans"], again["image_tokens"], again["encoded_tokens"]) == (1, 4, 0)


@on_sqlite
def test_a_smaller_step_is_no_cure_for_a_neighbours_image(spool, db_url, premigrated, command):
    world = RecordedWorld(spool, kv_blocks=20, encoder_budget=6, encoder_cache=6)
    world.submit([0], 4, id="stream")
    world.step()
    world.submit([1] * 7, 1, images=(picture(0, 6),))
    world.drain()
    world.ship(db_url)
    told = command("explain", "stream")
    assert "Most of that prefill was encoding" in told
    assert "--max-num-batched-tokens" not in told


def test_a_replayed_drafter_misses_and_stops_short_as_the_recorded_one_did():
    tally = Tally()
    for draft in [Draft(drafted=3, accepted=2), Draft(drafted=0, accepted=0)] * 500:
        tally.note(allowed=12, draft=draft)
    assert tally.chances(Chances()) == pytest.approx((2 / 3, 0.5, 0.1), abs=0.01)
    asks = (mock.Mock(number=1, tokens=range(known), most=12) for known in range(100))
    assert max(d.drafted - d.accepted for d in map(tally.chances(Chances()).guess, asks)) == 1


@on_sqlite
def test_a_lane_shows_the_wait_and_the_encoding(stored, database):
    with database.transaction() as connection:
        [lane] = lanes(connection, ["slow"], sa.true())
    stretches = lane["stretches"]
    told = [each.reason or each.state for each in stretches]
    assert told[:5] == ["images", "waiting", "no_encoder_budget", "encoding", "prefill"]
    assert stretches[4].start_ms - stretches[3].start_ms == pytest.approx(4, abs=0.01)


@on_sqlite
def test_an_export_says_which_images_are_equal_and_has_no_digest(stored, world, command):
    lines = [*map(json.loads, command("audit", "export").splitlines())]
    spans = {line["id"]: line["images"] for line in lines if "images" in line}
    one, two, three, same = (span["image"] for each in spans.values() for span in each)
    assert len({one, two, three}) == 3
    assert (same, spans["again"][0]["start"]) == (one, 1)
    encodes = [[each["start"] for each in line["encodes"]] for line in lines if "encodes" in line]
    assert encodes == [[0], [4], [0]]
    accepted = sum(each["accepted"] for line in lines for each in line.get("drafts", ()))
    assert accepted == world.requests[-1].accepted_tokens

    def tags(folder):
        entries = (e for p in recording.payloads(folder) for e in Segment.from_payload(p).entries)
        return {span.image for e in entries for each in e.arrivals for span in each.images}

    other = RecordedWorld(world.folder.with_name("other"), encoder_budget=4, encoder_cache=4)
    other.submit([0] * 5, 1, tenant="another", images=(picture(0, 4, 1),))
    other.drain()
    other.write("seal")
    assert tags(other.folder).isdisjoint(tags(world.folder))


@on_sqlite
def test_pruning_takes_the_counts_and_leaves_the_times(stored, database, command):
    prune(database, Retention(timedelta(0), timedelta(days=1)))
    [story] = command("explain", "guessed", "--json")
    assert story["drafted_tokens"] is None
    assert split(story)["drafting"]


@on_sqlite
def test_an_earlier_scheduler_may_store_the_new_reason_by_its_number(world, database, sql, command):
    def as_then(code):
        return Reason(code) if code < 9 else SimpleNamespace(name=f"CODE_{code}")

    with mock.patch.object(projection, "Reason", as_then):
        for payload in recording.payloads(world.folder):
            store(database, payload)
    assert sql("SELECT reason FROM events WHERE reason IS NOT NULL") == [("code_9",)]
    command("audit", "verify")
    assert "deferred, no_encoder_budget: its next image span has 4" in command("explain", "slow")
    sql("UPDATE events SET reason = 'code_8' WHERE reason = 'code_9'")
    assert "reason is 'code_8'" in command("audit", "verify", status=1)


def overdraft(entry):
    if entry.step.drafts.drafted:
        entry.step.drafts.drafted[0] += 9


def overaccept(entry):
    if entry.step.drafts.drafted:
        entry.step.drafts.accepted[0] = entry.step.drafts.drafted[0] + 1


def lose_drafts(entry):
    entry.step.ClearField("drafts")


def encode_another(entry):
    for encode in entry.step.encodes:
        encode.start += 1


@on_sqlite
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (overdraft, "tokens, and its plan allows"),
        (overaccept, "request 4 accepts"),
        (lose_drafts, "drafted_tokens, and its steps have 0"),
        (encode_another, "no plan encodes the span at 1 of request 1"),
    ],
)
def test_verify_holds_steps_to_their_plans(change, fault, world, spool, database, command):
    shutil.copytree(world.folder, spool)
    auditing.rewrite(spool, lambda segment: [*map(change, segment.entries)])
    for payload in recording.payloads(spool):
        store(database, payload)
    assert fault in command("audit", "verify", status=1)


@on_sqlite
def test_an_encoding_that_fails_with_the_next_one_launched_leaves_a_sound_audit(
    spool, db_url, command
):
    world = RecordedWorld(spool, kv_blocks=20, encoder_budget=4, encoder_cache=8)
    request = world.submit([0] * 9, 1, images=(picture(0, 4, 1), picture(4, 4, 2)))
    world.model.collect = lambda: StepOutput(tokens=[], counts=[0], unencoded=[0])
    world.step(lambda: None)
    del world.model.collect
    world.drain()
    assert (request.outcome, world.turns[1].step.overlapped) == ("error", True)
    world.ship(db_url)
    command("audit", "verify")


@on_sqlite
def test_a_replay_shows_what_speculation_earned(stored, command):
    def after(*flags):
        [replayed] = command("replay", "--request", "guessed", "--json", *flags)
        assert replayed["epochs"][0]["retraced"] == (not flags)
        return replayed["after"]["request"]["latency_s"], replayed["after"]["accepted_tokens"]

    recorded_s, some = after()
    plain_s, none = after("--no-speculation")
    perfect_s, most = after("--draft-acceptance", 1, "--draft-misses", 0)
    assert perfect_s < recorded_s < plain_s
    assert none == 0 < some < most


@on_sqlite
def test_a_replay_is_exact_though_a_tenant_leaves_and_returns_within_a_turn(spool, db_url, command):
    """Its acceptance is forgotten if the abort comes first, and that order is not on record."""
    world = RecordedWorld(spool, kv_blocks=200, drafter=Guesser("+" * 8 + "0" * 99))
    leaving = world.submit([0], 99)
    for _ in range(9):
        world.step()
    world.live.abort(leaving.id)
    world.submit([1], 30)
    world.drain()
    world.ship(db_url)
    [replayed] = command("replay", "--json")
    assert replayed["epochs"][0]["differs_at_step"] is None


@on_sqlite
@pytest.mark.parametrize("asks_ahead", [pytest.param(False, marks=pytest.mark.system), True])
def test_random_runs_verify_add_up_and_replay_exactly(asks_ahead, spool, db_url, command, sql):
    """Accepted drafts outgrow some plans that were asked ahead, which ends their leases unseen."""
    totals = Counter()
    for seed, policy, more in [
        (3, "priority", {"drafter": Guesser("+1-0+2+")}),
        (5, "slo", {"drafter": Guesser("++-", keeps_kv=True), "encoder_budget": 3}),
    ]:
        more |= {"encoder_cache": 4} if "encoder_budget" in more else {}
        totals += recording.busy(spool, seed, policy, asks_ahead, 2, **more).ship(db_url).totals()
    command("audit", "verify")
    for spent, latency_ns in sql("SELECT spent_ns, latency_ns FROM requests"):
        assert sum(json.loads(spent or "{}").values()) == latency_ns
    [replayed] = command("replay", "--json")
    assert [epoch["differs_at_step"] for epoch in replayed["epochs"]] == [None, None]
    assert replayed["after"] == replayed["before"]
    for count in ("preemptions", "drafted_tokens", "accepted_tokens", "encoded_tokens"):
        assert replayed["after"][count] == totals[count] > 0
