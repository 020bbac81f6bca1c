import json

import pytest

from kvplane.app.cli import main
from kvplane.tools.bench.workload import prompt_text
from kvplane.tools.traces.trace import PIECE_TOKENS, Row
from support import needs
from support.processes import Processes, free_port


@pytest.fixture(scope="module")
def node(real_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("bench")) as processes:
        yield processes.serve(real_model, "--fake-step-ms", 2, "--max-model-len", 600)


@pytest.fixture
def bench(node, capsys):
    def run(*flags, url=node.url, status=0):
        assert main.run(["bench", url, *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out + err

    return run


@pytest.mark.parametrize("flags", [[], ["--rate", 200], ["--concurrency", 2]])
def test_made_up_requests_have_the_sizes_asked_for(bench, flags):
    facts = bench("--requests", 9, "--prompt-tokens", 50, "--output-tokens", 12, "--json", *flags)
    assert (facts["completed"], facts["failed"]) == (9, {})
    assert (facts["prompt_tokens"], facts["output_tokens"]) == (9 * 50, 9 * 12)
    assert [report["requests"] for report in facts["classes"].values()] == [3, 3, 3]


def test_each_class_is_judged_by_its_own_targets(bench, node, tmp_path):
    classes = [
        {"name": "hopeless", "priority": 0, "ttft_s": 1e-6, "tpot_s": 100},
        {"name": "easy", "priority": 1, "ttft_s": 100, "tpot_s": 100},
    ]
    (path := tmp_path / "classes.json").write_text(json.dumps(classes))
    flags = "--requests", 4, "--output-tokens", 3, "--chat", "--classes", path, "--json"
    assert bench(*flags, url=f"{node.url}/v1/")["attainment"] == {"hopeless": 0, "easy": 1}


def test_a_trace_runs_and_its_failures_are_counted_with_their_cause(bench):
    trace = needs.REPOSITORY / "examples/trace.csv"
    text = bench("--trace", trace, "--requests", 12, "--rate", 100)
    assert "of 12 requests completed" in text
    assert "failed with HTTP 400" in text
    assert "maximum context length is 600" in text


def test_a_trace_takes_its_flags_and_an_output_of_0_is_one_token(bench, tmp_path):
    (trace := tmp_path / "trace.csv").write_text(
        "timestamp,input_length,output_length\n0,9,0\n5,9,2"
    )
    facts = bench("--trace", trace, "--time-unit", "ms", "--json")
    assert (facts["completed"], facts["output_tokens"]) == (2, 3)


def test_a_run_in_which_nothing_completes_fails(bench):
    assert "failed with HTTP 404" in bench("--requests", 2, "--model", "other", status=1)


def test_mistakes_are_named(bench):
    assert "Cannot list the models" in bench(url=f"127.0.0.1:{free_port()}", status=2)
    assert "is not a URL" in bench(url="grpc://127.0.0.1:1", status=2)
    assert "not a JSON object" in bench("--extra-body", "[1]", status=2)


def test_prompts_share_a_prefix_where_the_trace_says_so_and_within_one_run_only():
    first, second = (Row(0, 0, PIECE_TOKENS + 20, 1, (7, last)) for last in (8, 9))
    words = [prompt_text(*case).split() for case in ((first, "a"), (second, "a"), (first, "b"))]
    assert words[0][:PIECE_TOKENS] == words[1][:PIECE_TOKENS] != words[2][:PIECE_TOKENS]
    assert words[0] != words[1]
