import json
import subprocess
import sys

import pytest

from kvplane.app.cli import main
from kvplane.contract.cost import StepCost
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.tools.simulator import saturation, sizing
from kvplane.tools.simulator.simulated_model import TimedModel
from support.needs import REPOSITORY

EXAMPLES = REPOSITORY / "examples"
ROUND_COST = {"base_ps": 10 * 10**9, "token_ps": 10**9}  # 10 ms a step and 1 ms a token
STRICT = {"name": "strict", "priority": 0, "ttft_s": 0.02, "tpot_s": 0.02}
LAX = {"name": "lax", "priority": 1, "ttft_s": 1, "tpot_s": 1}


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """These traces are regular, so fewer requests give the same figures."""
    monkeypatch.setattr(saturation, "_LEAST_REQUESTS", 20)
    monkeypatch.setattr(sizing, "_ENOUGH_REQUESTS", 160)


@pytest.fixture
def simulate(tmp_path, capsys):
    """Runs rows of (ms, prompt, output[, ids]). Gives the JSON, the text, or the complaint."""

    def simulate(rows, *flags, cost=ROUND_COST, classes=(STRICT, LAX), text=False):
        keys = ("timestamp", "input_length", "output_length", "hash_ids")
        trace = tmp_path / "trace.jsonl"
        trace.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=False))) for row in rows))
        command = ["simulate", trace, "--scheduling-policy=fcfs", *([] if text else ["--json"])]
        for name, content in (("cost", cost), ("classes", classes)):
            if content:
                (tmp_path / name).write_text(json.dumps(content))
                command += [f"--{name}", tmp_path / name]
        status = main.run([*map(str, command), *map(str, flags)])
        out, err = capsys.readouterr()
        assert (status, bool(out), bool(err)) in [(0, True, False), (2, False, True)]
        return err or (out if text else json.loads(out))

    return simulate


def test_two_requests_worked_by_hand(simulate):
    # Steps end at 20 ms (A's prompt), 51 (A's decode and B's prompt) and 63 (two decodes).
    result = simulate([(0, 10, 3), (15, 20, 2)])
    counts = [result[name] for name in ("requests", "completed", "steps", "output_tokens")]
    assert counts == [2, 2, 3, 5]
    assert result["duration_s"] == 0.063
    medians = [(c["ttft_s"]["p50"], c["tpot_s"]["p50"]) for c in result["classes"].values()]
    assert medians == [(0.020, 0.0215), (0.036, 0.012)]
    assert result["attainment"] == {"strict": 0, "lax": 1}


def test_the_table_says_the_same(simulate):
    lines = simulate([(0, 10, 3), (15, 20, 2)], text=True).splitlines()
    assert lines[0] == "Simulated 2 requests at 66.67 a second, over 0.1 s: 2 completed."
    assert " ".join(lines[-1].split()) == f"lax 1 100.0% 1 s{' 36 ms' * 4} 1 s{' 12 ms' * 4}"
    assert lines[3:6] == [
        "1 met their targets, a goodput of 15.87 a second over the whole run.",
        "This run is not sustained:",
        "  strict: under 90% meet both targets.",
    ]


def test_the_default_cost(simulate):
    result = simulate([(0, 1000, 2)], cost=None)
    assert result["ttft_s"]["p50"] == pytest.approx(1e-3 + 1000 * 27e-6 + 500_500 * 1.05e-9)
    assert result["tpot_s"]["p50"] == pytest.approx(1e-3 + 5.3e-3 + 1001 * 47e-9)


def test_time_outside_steps_delays_the_first_token_and_no_other(simulate):
    result = simulate([(0, 10, 3)], cost=ROUND_COST | {"request_ps": 4 * 10**9})
    assert (result["ttft_s"]["p50"], result["tpot_s"]["p50"]) == (0.024, 0.011)


def test_an_idle_node_waits_for_the_next_arrival_at_the_given_rate(simulate):
    assert simulate([(0, 10, 1), (1, 10, 1)], "--rate", 0.5)["duration_s"] == 2.02


def test_a_part_keeps_the_classes_of_the_whole(simulate):
    result = simulate([(0, 10, 1), (100, 10, 1)], "--part", "50:")
    assert result["attainment"] == {"strict": None, "lax": 1}


def test_equal_ids_hit_the_prefix_cache(simulate):
    rows = [(0, 600, 1, [1, 2]), (5000, 600, 1, [1, 3]), (9000, 600, 1)]
    assert simulate(rows)["cached_tokens"] == 512
    assert simulate(rows, "--no-enable-prefix-caching")["cached_tokens"] == 0


def test_only_what_cannot_fit_is_refused_and_long_outputs_are_whole(simulate):
    result = simulate([(0, 50, 14), (0, 50, 15), (0, 0, 1), (0, 5, 0)], "--kv-blocks", 4)
    assert [result[name] for name in ("completed", "refused", "output_tokens")] == [2, 2, 15]
    assert simulate([(0, 1, 2100)])["output_tokens"] == 2100


def test_max_tokens_tells_nothing_of_the_true_length(simulate, monkeypatch):
    asked, submit = [], LiveRequests.submit
    monkeypatch.setattr(
        LiveRequests, "submit", lambda e, s: asked.append(s.max_tokens) or submit(e, s)
    )
    simulate([(0, 50, 2), (0, 50, 14)])
    simulate([(0, 50, 2), (0, 50, 14)], "--max-model-len", 64)
    assert asked == [2048, 2048, 14, 14]


def test_a_tight_pool_preempts_and_still_finishes(simulate):
    result = simulate([(0, 16, 40), (0, 16, 40)], "--kv-blocks", 4)
    assert [result[name] for name in ("preemptions", "completed", "output_tokens")] == [1, 2, 80]


def test_a_full_queue_sheds(simulate):
    result = simulate([(0, 10, 1)] * 5, "--max-num-queued-reqs", 2)
    assert (result["completed"], result["shed"], result["sustained"]) == (2, 3, False)


def test_a_swap_takes_time_for_each_block_in_each_direction():
    model = TimedModel(StepCost(swap_ps=5_000_000), block_size=16)
    model.swap([(0, 0), (1, 1)], [(2, 2)])
    assert model.clock() == 3 * 16 * 5000


def test_capacity_is_a_rung_below_where_requests_begin_to_queue(simulate):
    # Each takes its whole target of 20 ms, so 50 a second is the most, and 49.46 the last rung.
    rows = [(1000 * second, 10, 1) for second in range(11)]
    result = simulate(rows, "--find-capacity", classes=[STRICT])
    assert (result["capacity"], result["sustained"], result["requests"]) == (48.49, True, 11)
    assert result["rate"] == pytest.approx(48.49)


def test_capacity_is_never_above_saturation(simulate):
    # Ten plays of these would meet the target at any rate, though the node ends only 50 a second.
    flags = ("--find-capacity", "--max-num-seqs", 1)
    text = simulate([(0, 10, 1), (1000, 10, 1)], *flags, classes=[LAX], text=True)
    assert text.startswith("Capacity: 49.46 requests a second")
    assert "The node saturates at 50 requests a second." in text


def test_a_short_trace_is_repeated_until_its_requests_have_piled_up(simulate):
    # A TPOT of 20 ms allows 10 tokens a step, and each request has 10: 50 requests a second.
    rows = [(0, 1, 10), (1000, 1, 10)]
    options = {"classes": [LAX | {"tpot_s": 0.02}]}
    result = simulate(rows, "--find-capacity", "--max-num-seqs", 15, **options)
    assert result["saturation_rate"] == pytest.approx(60, rel=0.01)  # 15 tokens in 25 ms
    assert result["plays"] > 10
    assert 44 < result["capacity"] <= 50
    assert simulate(rows, "--rate", result["capacity"], "--repeat", 100, **options)["sustained"]


@pytest.mark.parametrize(
    ("rows", "flags", "cost", "rate"),
    [
        ([(10, 1), (30, 1)], ["--max-num-batched-tokens", 10], ROUND_COST, 25),
        ([(1, 4)] * 3, ["--max-num-seqs", 7], {"floor_ps": 10**10}, 175),
        ([(15, 2)] * 2, ["--kv-blocks", 5, "--block-size", 32], {"floor_ps": 10**10}, 250),
        ([(40, 1, [1, 2]), (40, 1, [1, 3])], ["--max-num-seqs", 1], {"token_ps": 10**9}, 41.67),
        ([(1, 4)] * 3, ["--max-num-seqs", 2], {"floor_ps": 10**10, "expert_permille": 500}, 66.67),
    ],
    ids=["budget", "slots", "pool", "prefixes", "experts"],
)
def test_saturation_worked_by_hand(simulate, rows, flags, cost, rate):
    rows = [(1000 * second, *row) for second, row in enumerate(rows)]
    flags = ["--find-capacity", "--hash-block-size", 32, *flags]
    result = simulate(rows, *flags, cost=cost, classes=[LAX])
    assert result["saturation_rate"] == pytest.approx(rate, rel=0.005)


def test_a_repeat_keeps_the_rate_and_the_turns_and_shares_no_prefix(simulate):
    rows = [(0, 600, 1, [1, 2]), (1000, 600, 1, [1, 3]), (4000, 600, 1, [4, 1])]
    result = simulate(rows, "--repeat", 4)
    assert (result["requests"], result["rate"], result["cached_tokens"]) == (12, 0.5, 4 * 512)
    assert [each["requests"] for each in result["classes"].values()] == [6, 6]


def test_a_capacity_of_0_comes_with_a_run_that_shows_why(simulate):
    # Only in the second play does the long prompt come to the strict class.
    rows = [(0, 10, 1), (1000, 11, 1), (2000, 10, 1)]
    result = simulate(rows, "--find-capacity")
    assert (result["capacity"], [*result["broken_rules"]]) == (0, ["strict"])
    refused = simulate(rows, "--find-capacity", "--max-model-len", 5)
    assert (refused["capacity"], refused["saturation_rate"], refused["refused"]) == (0, 0, 3)


def test_the_cost_file_gives_the_pool_unless_a_flag_does(simulate):
    cost = ROUND_COST | {"pool_tokens": 64}
    assert simulate([(0, 100, 1)], cost=cost)["refused"] == 1
    assert simulate([(0, 100, 1)], "--kv-blocks", 7, cost=cost)["refused"] == 0


def test_a_plot_shows_each_class(simulate, tmp_path):
    simulate([(0, 10, 3), (15, 20, 1)], "--plot", tmp_path / "latency.svg")
    drawing = (tmp_path / "latency.svg").read_text()
    assert all(word in drawing for word in ("<svg", "strict", "lax", "first token"))


@pytest.mark.parametrize(
    ("flags", "cost", "complaint"),
    [
        (["--rate", "0"], None, "above 0"),
        (["--rate", "2"], None, "no rate to scale"),
        (["--find-capacity"], None, "no rate to scale"),
        (["--repeat", "999999999"], None, "Lower --repeat to 5000000"),
        (["--part", "60:50"], None, "FROM:TO"),
        (["--part", "0:10"], None, "Widen --part"),
        (["--plot", "latency.doc"], None, ".png"),
        (["--kv-blocks", "2", "--max-model-len", "99"], None, "--kv-blocks to 7"),
        (["--swap-blocks", "8"], ROUND_COST, "has no swap_ps"),
        ([], {"tokens_ps": 1}, "Did you mean 'token_ps'?"),
        ([], {"floor_ps": 1, "expert_permille": 1001}, "expert_permille"),
        ([], {"pair_ps": 1}, "a step takes no time"),
    ],
)
def test_a_mistake_is_named(simulate, flags, cost, complaint):
    assert complaint in simulate([(0, 10, 1), (0, 10, 1)], *flags, cost=cost)


@pytest.mark.parametrize(("trace", "requests"), [("trace.csv", 30), ("conversations.jsonl", 4)])
def test_the_examples_run_with_no_model_libraries(trace, requests):
    code = "import sys; sys.modules['torch'] = None; import kvplane.tools.__main__"
    command = [sys.executable, "-c", code, "simulate", EXAMPLES / trace, "--json", "--part=:10"]
    command += ["--scheduling-policy=slo", "--classes", EXAMPLES / "classes.json"]
    assert json.loads(subprocess.check_output(command))["completed"] == requests


# Each takes 110 ms for its prompt and 11 ms for its second token, and four come together.
BURSTS = [(1000 * burst, 100, 2) for burst in range(3) for _ in range(4)]
BRISK = [{"name": "brisk", "priority": 0, "ttft_s": 0.25, "tpot_s": 1}]


def test_a_fleet_of_one_node_runs_as_the_node_alone(simulate):
    rows = [(7 * n, 10 + n, 1 + n % 5, [n % 3]) for n in range(20)]
    assert simulate(rows, "--nodes=1") == simulate(rows) | {"nodes": 1}


def test_the_fewest_nodes_are_found(simulate):
    found = simulate(BURSTS, "--find-nodes", classes=BRISK)
    assert found["sustained"]
    assert 2 <= found["nodes"] <= 3
    assert not simulate(BURSTS, f"--nodes={found['nodes'] - 1}", classes=BRISK)["sustained"]


def test_no_number_of_nodes_may_be_enough(simulate):
    assert simulate(BURSTS[:4], "--find-nodes", text=True).startswith("No number of nodes")


def test_in_a_fleet_conversations_stay_with_their_prefixes(simulate):
    rows = [(2000 * turn + 400 * chat, 513, 2, [chat, 9]) for turn in range(3) for chat in range(5)]
    assert simulate(rows, "--nodes=3")["cached_tokens"] == 2 * 5 * 512


def test_a_prefill_node_hands_its_streams_over_with_their_kv(simulate):
    rows = [(1000 * n, 500, 30) for n in range(3)]
    result = simulate(rows, "--nodes=2", "--prefill-nodes=1")
    assert (result["completed"], result["moves"], result["output_tokens"]) == (3, 3, 90)
    assert result["ttft_s"]["max"] == 0.51
    assert result["tpot_s"]["max"] < 0.012  # 28 ms if the prompt were computed again


def test_a_move_spares_an_eviction(simulate):
    """Two streams outgrow a node. The other was busy with a long prompt when they came."""
    rows = [(0, 600, 1), (200, 200, 150), (205, 1, 1), (210, 200, 150)]  # routers take turns
    flags = "--nodes=2", "--kv-blocks=40", "--max-num-batched-tokens=64"
    moving = simulate(rows, *flags)
    staying = simulate(rows, *flags, "--no-moves")
    assert moving["moves"] >= 1 > staying["moves"]
    assert moving["preemptions"] == 0 < staying["preemptions"]


def test_a_fleet_saturates_at_about_the_sum_of_its_nodes(simulate, monkeypatch):
    monkeypatch.setattr(sizing, "_ENOUGH_REQUESTS", 1)
    rows = [(100 * n, 100, 1) for n in range(8)]
    flags = "--find-capacity", "--max-num-seqs=2", "--rate=20"
    alone = simulate(rows, *flags, classes=[LAX])["saturation_rate"]
    fleet = simulate(rows, *flags, "--nodes=2", classes=[LAX])["saturation_rate"]
    assert fleet == pytest.approx(2 * alone, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--prefill-nodes=2 --nodes=2", "Give --nodes 3"),
        ("--prefill-nodes=1 --nodes=2 --no-moves", "Leave out --no-moves"),
        ("--prefill-nodes=1 --find-nodes", "Leave out --prefill-nodes"),
        ("--find-capacity --find-nodes", "only one"),
    ],
)
def test_a_fleet_that_makes_no_sense_is_refused(simulate, flags, cure):
    assert cure in simulate(BURSTS, *flags.split())


NGRAM = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}')
DRAFT_MODEL = ("--speculative-config", '{"model": "small", "num_speculative_tokens": 4}')


@pytest.mark.parametrize(
    ("flags", "cost", "step_ms", "read_ms"),
    [
        (NGRAM, {}, 0, 0),
        (NGRAM, {"drafting_ps": 10**9}, 1, 0),
        (DRAFT_MODEL, {"draft_token_ps": 10**8}, 0, 0.1),
    ],
)
def test_a_perfect_drafter_saves_steps_and_takes_its_time(simulate, flags, cost, step_ms, read_ms):
    result = simulate([(0, 10, 201)], *flags, "--draft-acceptance", 1, cost=ROUND_COST | cost)
    steps, drafted = result["steps"], result["drafted_tokens"]
    assert (result["output_tokens"], result["accepted_tokens"]) == (201, 201 - steps)
    assert steps < 50
    of_the_model_ms = 10 * steps + 10 + (steps - 1) + drafted
    # A draft model reads the prompt, and after that the last token of each draft.
    of_the_drafter_ms = step_ms * (steps - 1) + read_ms * (10 + steps - 2 + drafted)
    assert result["duration_s"] * 1000 == pytest.approx(of_the_model_ms + of_the_drafter_ms)


def test_drafts_are_accepted_as_often_as_is_stated(simulate):
    flags = "-sc", '{"method": "ngram", "num_speculative_tokens": 1}', "--draft-misses", 0.5
    result = simulate([(0, 10, 1000)], *flags, "--draft-acceptance", 0.8)
    assert result["accepted_tokens"] / result["drafted_tokens"] == pytest.approx(0.8, abs=0.06)
    assert result["drafted_tokens"] / result["steps"] == pytest.approx(0.5, abs=0.06)


def test_a_drafter_that_costs_more_than_the_model_is_soon_left_alone(simulate):
    cheap, dear = (simulate([(0, 10, 200)], *DRAFT_MODEL, "--draft-cost", x) for x in (0.02, 2))
    assert dear["drafted_tokens"] < 20 < cheap["drafted_tokens"]


def test_images_lengthen_the_prompt_and_pay_for_encoding(simulate):
    flags = "--images", 2, "--image-tokens", 8, "--max-num-encoder-input-tokens", 8
    result = simulate([(0, 10, 1)], *flags, cost=ROUND_COST | {"encode_ps": 5 * 10**9})
    assert [result[name] for name in ("prompt_tokens", "encoded_tokens", "steps")] == [26, 16, 2]
    assert result["duration_s"] == pytest.approx((2 * 10 + 26 + 16 * 5) / 1000)
    some = simulate([(0, 10, 1)] * 100, "--images", 1, "--image-share", 0.25, cost=None)
    assert some["encoded_tokens"] / 256 == pytest.approx(25, abs=2)


@pytest.mark.parametrize(
    ("flags", "cost", "complaint"),
    [
        (("--draft-acceptance", 0.5), {}, "no drafter for --draft-acceptance"),
        ((*NGRAM, "--draft-acceptance", "0.5,2"), {}, "numbers from 0 to 1"),
        (NGRAM, {"state_tokens": 32}, "does not work with recurrent state"),
        (("--images", 1), {}, "has no encode_ps"),
    ],
)
def test_a_drafter_or_images_that_cannot_be_simulated_are_refused(simulate, flags, cost, complaint):
    assert complaint in simulate([(0, 10, 1)], *flags, cost=ROUND_COST | cost)


def test_a_fleet_counts_what_a_requests_earlier_node_encoded(simulate):
    flags = "--nodes", 2, "--prefill-nodes", 1, "--images", 1, *NGRAM
    result = simulate([(0, 10, 400)], *flags, cost=None)
    assert (result["moves"], result["encoded_tokens"]) == (1, 256)
