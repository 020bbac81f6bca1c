"""`explain` and `requests`. A step takes 1 ms and a quarter for each token."""

import pytest

from kvplane.dataplane.engine.records.journal import CHANGES_IN_FULL
from kvplane.dataplane.protocol.submission import Outcome, Submission
from support.recording import RecordedWorld
from support.world import MS

HOSTILE = "<b>x</b>\x1b[2J\r\nforged\u202e\x9b"


def split_ms(story):
    assert sum(piece["seconds"] for piece in story["split"]) == pytest.approx(story["latency_s"])
    return {piece["part"]: round(piece["seconds"] * 1000, 6) for piece in story["split"]}


def test_it_opens_with_the_answer(eviction, command):
    told = command("explain", "background")
    assert told.splitlines()[0] == (
        "background took 17.2 ms: lost 3 ms in steps that evicted it; lost 3 ms to a slow reader; "
        "waited 1.25 ms for KV blocks; evicted once for urgent (priority 0); recomputed 6 tokens."
    )
    assert "tenant acme, priority 5 (it asked for 1), class batch" in told
    assert "no_blocks: needs 4 KV block(s); 1 are free" in told
    assert "1.25 ms went to those who held the KV blocks: tenant default 1.25 ms." in told
    assert "kvplane replay --request background --kv-blocks N" in told
    [victim], [beneficiary] = (command("explain", n, "--json") for n in ("background", "urgent"))
    assert split_ms(victim) == {
        "prefill": 2.25,
        "decode": 5,
        "preempted": 3,
        "no_blocks": 1.25,
        "recompute": 2.75,
        "slow_reader": 3,
    }
    assert beneficiary["evicted"] == ["background"]
    assert beneficiary["answer"].endswith("with no notable delay")


def test_it_finds_attempts_traces_and_choices(eviction, spool, db_url, command):
    def found(name):
        return [story["id"] for story in command("explain", name, "--json")]

    world = RecordedWorld(spool)
    for name in ("cmpl-a", "cmpl-a-1", "cmpl-a-2", "cmpl-ab"):
        world.submit([0], 1, id=name)
    world.drain()
    world.ship(db_url)
    assert found("mine") == ["background", "urgent"]
    assert found("AB" * 16) == found(f"00-{'ab' * 16}-{'cd' * 8}-01") == ["background"]
    assert found("cmpl-a") == ["cmpl-a", "cmpl-a-1", "cmpl-a-2"]
    assert found("cmpl-a-1") == ["cmpl-a-1"]
    for unknown in ("nobody", "\udcff"):
        assert "has no request" in command("explain", unknown, status=2)


def test_a_neighbours_prefill_and_the_scheduler_are_charged(spool, db_url, command):
    world = RecordedWorld(spool, kv_blocks=40, max_num_batched_tokens=64, plan_ns=2 * MS)
    world.submit([0], 3, id="stream")
    world.step()
    world.submit([1] * 40, 1, id="long")
    world.step()
    world.now -= 4 * MS  # it came during that step
    world.submit([2], 1, id="late")
    world.now += 4 * MS
    world.drain()
    world.ship(db_url)
    [stream], [late] = (command("explain", name, "--json") for name in ("stream", "late"))
    assert split_ms(stream) == {
        "scheduler": 6,
        "prefill": 1.25,
        "decode": 2.5,
        "neighbour_prefill": 10.25,
    }
    assert "lost 10.2 ms to neighbours' prefill, above all that of long" in stream["answer"]
    assert split_ms(late)["neighbour_prefill"] == pytest.approx(4 * 10 / 11.25)
    assert late["neighbour"] == "long"


def test_changes_that_are_left_out_as_flapping_still_count(spool, db_url, command):
    options = {"kv_blocks": 400, "max_num_batched_tokens": 2, "prefill_schedule_interval": 2}
    world = RecordedWorld(spool, turns_per_segment=100, **options)
    world.submit([0], 2 * CHANGES_IN_FULL + 1, id="stream")
    world.step()
    world.submit([1] * CHANGES_IN_FULL, 1, id="flapping")
    world.drain()
    world.ship(db_url)
    [story] = command("explain", "flapping", "--json")
    assert any(event["coalesced"] for event in story["events"])
    assert split_ms(story)["prefill_interval"] == 1.25 * (CHANGES_IN_FULL - 1)
    waits = {wait["resource"]: wait["seconds"] for wait in story["waits"]}
    assert waits["budget"] + waits[None] == pytest.approx(0.00125 * (CHANGES_IN_FULL - 1))
    assert any("--prefill-schedule-interval 1" in note for note in story["notes"])


def test_refused_aborted_and_unfinished_requests(spool, db_url, command):
    world = RecordedWorld(spool, max_num_seqs=1)
    for name, prompt in (("running", 1), ("first", 1), ("second", 1), ("huge", 99)):
        world.submit([0] * prompt, 9, id=name)
    world.step()
    world.step()
    world.live.abort("second")
    world.step()
    world.ship(db_url, seal=False)
    assert "refused (This model's maximum context length is 16" in command("explain", "huge")
    assert "its client left; waited 2.5 ms" in command("explain", "second")
    told = command("explain", "first")
    assert told.startswith("first has taken 3.75 ms: has not ended; waited 2.5 ms for a slot;")
    assert "It still runs, or the node died" in told


def test_the_time_before_the_queue_is_told_apart(spool, db_url, command):
    world = RecordedWorld(spool)
    prepared = {
        "tokenizing_queue": 9 * MS,
        "tokenizing": MS,
        "grammar_queue": 7 * MS,
        "grammar": MS,
    }
    world.live.submit(Submission("served", bytes(4), 1, world.now - 20 * MS, prepared_ns=prepared))
    shed = Submission("shed", b"", 0, world.now - 9 * MS, prepared_ns={"tokenizing_queue": 9 * MS})
    world.live.turn_away([shed], Outcome.SHED, "Too many.")
    world.drain()
    world.ship(db_url)
    [served] = command("explain", "served", "--json")
    assert split_ms(served) == {p: ns / MS for p, ns in prepared.items()} | {
        "intake": 2,
        "prefill": 1.25,
    }
    assert served["answer"].startswith("waited 9 ms to be tokenised; waited 7 ms for the grammar")
    told = command("explain", "shed")
    assert told.startswith("shed took 9 ms: shed (Too many); waited 9 ms to be tokenised.")
    assert "0 tokens" not in told


def test_an_audit_without_any_event(spool, db_url, command):
    world = RecordedWorld(spool)
    world.submit([0] * 99, 1, id="huge")
    world.drain()
    world.ship(db_url)
    assert command("explain", "huge", "--json")[0]["waits"] == []
    assert command("requests", "--group-by", "node", "--json")[0]["slot_s"] == 0
    assert "No request matches" in command("requests", "--bucket", "1m", "--tenant", "nobody")


def test_a_story_outlives_its_segments(eviction, command):
    [before] = command("explain", "background", "--json")
    command("audit", "prune", "--older-than", "0")
    [after] = command("explain", "background", "--json")
    assert after.pop("notes")[-1] == "Its segments are pruned, so its steps cannot be replayed."
    assert after.items() <= before.items()
    assert "no segments of background" in command("replay", "--request", "background", status=2)


def test_markup_and_control_characters_stay_text(spool, db_url, command):
    world = RecordedWorld(spool, max_num_seqs=1)
    for name in ("one", "two"):
        world.submit([0], 2, id=name, alias=HOSTILE, tenant=HOSTILE)
    world.drain()
    world.ship(db_url)
    for words in (["explain", HOSTILE], ["requests"], ["requests", "--group-by", "tenant"]):
        printed = command(*words)
        assert r"<b>x</b>\x1b[2J\r\nforged\u202e\x9b" in printed
        assert printed.replace("\n", "").isprintable()
        assert command(*words, "--json")[0]["tenant"] == HOSTILE
    assert command("audit", "export").isascii()


def test_requests_are_filtered_sorted_and_grouped(eviction, spool, db_url, command):
    def ids(*flags):
        return [row["id"] for row in command("requests", "--json", *flags)]

    world = RecordedWorld(spool, node="node-b", age_s=7200)
    world.submit([0], 9, id="orphan", priority=1)
    world.step()
    world.ship(db_url, seal=False)
    assert ids() == ["huge", "urgent", "background", "orphan"]
    assert ids("--since", "15m") == ["huge", "urgent", "background"]
    assert ids("--until", "1h") == ids("--node", "node-b") == ["orphan"]
    assert ids("--since", "2020-01-01T00:00+02:00", "--class", "standard") == ["orphan"]
    assert ids("--tenant", "acme") == ids("--sort", "latency", "--limit", 1) == ["background"]
    assert ids("--outcome", "refused") == ["huge"]
    assert ids("--slower-than", "15ms") == ["background"]
    totals = command("requests", "--since", "15m", "--group-by", "tenant", "--json")
    names = ("tenant", "requests", "completed", "prompt_tokens", "output_tokens", "preemptions")
    assert [[row[name] for name in names] for row in totals] == [
        ["default", 2, 1, 8, 2, 0],
        ["acme", 1, 1, 5, 6, 1],
    ]
    assert totals[1]["share"] == pytest.approx(11 / 21)
    assert "--limit 0 shows all" in command("requests", "--limit", 1)
    assert "No request matches" in command("requests", "--tenant", "nobody")
    assert "such as 15m" in command("requests", "--since", "yesterday", status=2)
    assert "Swap them" in command("requests", "--since", "1m", "--until", "1h", status=2)
