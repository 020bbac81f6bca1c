import json
import os
import secrets
import socket
import subprocess
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest import mock

import grpc
import psutil
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from kvplane.app.cli import main
from kvplane.app.processes.preparing import export_telemetry
from kvplane.common import otel_variables, tracing
from kvplane.common.errors import UserError
from kvplane.v1 import inference_pb2_grpc
from kvplane.v1.inference_pb2 import GenerateRequest
from support import needs
from support.collector import Collector
from support.processes import Processes, events, eventually, free_port, story

ONE_SLOT = ("--fake-step-ms", 2, "--max-num-seqs", 1, "--served-model-name", "tiny")
CALLERS_SPAN = "00f067aa0ba902b7"


def caller(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-{flags}"}


def post(node, headers, **body):
    body = {"prompt": "Hello", "ignore_eos": True, "temperature": 0} | body
    return node.http.post("/v1/completions", json=body, headers=headers)


def preempt(node):
    """A background request runs, an urgent one takes its slot, and it resumes."""
    (victim_trace, victim_headers), (urgent_trace, urgent_headers) = caller(), caller()
    body = {"prompt": "A secret", "max_tokens": 30000, "ignore_eos": True, "stream": True}
    headers = victim_headers | {"tracestate": "shop=basket"}
    options = {"json": body | {"priority": 2}, "headers": headers}
    with node.http.stream("POST", "/v1/completions", **options) as response:
        chunks = events(response)
        victim = next(chunks)["id"]
        urgent = post(node, urgent_headers, max_tokens=20).json()["id"]
        made = node.metric("vllm:generation_tokens_total")
        eventually(lambda: node.metric("vllm:generation_tokens_total") > made)
    return SimpleNamespace(
        victim=victim, urgent=urgent, victim_trace=victim_trace, urgent_trace=urgent_trace
    )


@pytest.fixture(scope="module", params=["grpc", pytest.param("http", marks=pytest.mark.system)])
def traced(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    with closing(Collector()) as collector, Processes(folder) as processes:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
            patch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=test")
            flags = ["--enable-log-requests", "--log-format", "json"]
            if request.param == "grpc":
                flags += ["--otlp-traces-endpoint", f"grpc://{collector.grpc_address}"]
            else:
                patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http_url)
                patch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
            node = processes.serve(tiny_model, *ONE_SLOT, *flags)
        node.db, node.collector, node.run = processes.db, collector, preempt(node)
        yield node


def test_a_preempted_request_is_under_the_callers_trace(traced):
    collector, run = traced.collector, traced.run
    root = collector.wait_for("llm_request", run.victim_trace)
    assert (root.parent, root.raw.trace_state) == (CALLERS_SPAN, "shop=basket")
    assert root.raw.kind == Span.SPAN_KIND_SERVER
    assert root.resource["service.name"] == "kvplane-node"
    assert root.resource["deployment.environment.name"] == "test"
    queue, prefill, decode, preempted = children = collector.children(root)
    assert [span.name for span in children] == ["queue", "prefill", "decode", "preempted"]
    assert (queue.end, prefill.end, decode.end) == (prefill.start, decode.start, root.end)
    assert abs(queue.start - root.start) < 50e6
    assert decode.start < preempted.start < preempted.end < decode.end

    urgent = collector.wait_for("llm_request", run.urgent_trace)
    assert ("beneficiary", run.urgent_trace, urgent.id) in preempted.links
    assert preempted.attributes["kvplane.beneficiary"] == run.urgent
    assert preempted.attributes["kvplane.reason"] == "no_slot"
    assert (
        0 < preempted.attributes["kvplane.waited.no_slot"] < (preempted.end - preempted.start) / 1e9
    )
    assert root.attributes["kvplane.preemptions"] == 1
    assert root.attributes["kvplane.class"] == "batch"
    assert story(traced.db, run.victim)["trace_id"] == run.victim_trace
    assert not any(b"secret" in span.raw.SerializeToString() for span in collector.spans)


def test_an_eviction_leads_to_the_schedulers_span(traced):
    collector, run = traced.collector, traced.run
    preempted = collector.wait_for("preempted", run.victim_trace)
    linked = [
        collector.wait_for("schedule", t) for role, t, _ in preempted.links if role == "decision"
    ]
    [schedule] = [span for span in linked if span.attributes["kvplane.preempted"]]
    assert ("victim", run.victim_trace, preempted.parent) in schedule.links
    decide = collector.wait_for("decide", schedule.trace_id)
    assert decide.parent == schedule.id
    assert decide.resource["service.name"] == "kvplane-scheduler"
    assert decide.attributes["kvplane.step"] == preempted.attributes["kvplane.step"]


def test_a_span_has_vllms_attributes_and_the_conventions(traced):
    root = traced.collector.wait_for("llm_request", traced.run.urgent_trace)
    gen_ai = {name.removeprefix("gen_ai."): value for name, value in root.attributes.items()}
    prompt_tokens = story(traced.db, traced.run.urgent)["prompt_tokens"]
    expected = {
        "request.id": traced.run.urgent,
        "request.max_tokens": 20,
        "request.temperature": 0.0,
        "request.top_p": 1.0,
        "request.n": 1,
        "usage.prompt_tokens": prompt_tokens,
        "usage.completion_tokens": 20,
        "operation.name": "text_completion",
        "request.model": "tiny",
        "response.id": traced.run.urgent,
        "response.finish_reasons": ["length"],
        "usage.input_tokens": prompt_tokens,
        "usage.output_tokens": 20,
    }
    assert {name: gen_ai[name] for name in expected} == expected
    queue, prefill, decode, inference = (
        gen_ai[f"latency.time_in_{part}"]
        for part in ("queue", "model_prefill", "model_decode", "model_inference")
    )
    assert gen_ai["latency.time_to_first_token"] == pytest.approx(queue + prefill)
    assert inference == pytest.approx(prefill + decode)
    assert gen_ai["latency.e2e"] == pytest.approx(queue + inference)


def test_a_grpc_call_continues_its_trace_with_no_span_for_a_token(traced):
    trace_id, headers = caller()
    with grpc.insecure_channel(traced.grpc_address) as channel:
        request = GenerateRequest(text="Hello", max_tokens=150, ignore_eos=True)
        list(
            inference_pb2_grpc.InferenceStub(channel).Generate(request, metadata=[*headers.items()])
        )
    assert traced.collector.wait_for("llm_request", trace_id).parent == CALLERS_SPAN
    assert sum(span.trace_id == trace_id for span in traced.collector.spans) == 4


def test_a_refusal_is_an_error(traced):
    trace_id, headers = caller()
    assert post(traced, headers, max_tokens=10**6).status_code == 400
    root = traced.collector.wait_for("llm_request", trace_id)
    assert root.raw.status.code == Status.STATUS_CODE_ERROR
    assert root.attributes["error.type"] == "refused"


def test_the_callers_choice_not_to_sample_holds_and_a_bad_header_starts_a_trace(traced):
    unsampled, headers = caller(flags="00")
    quiet = post(traced, headers, max_tokens=2).json()["id"]
    loud = post(traced, {"traceparent": "00-nonsense"}, max_tokens=2).json()["id"]
    root = traced.collector.wait_for("llm_request", story(traced.db, loud)["trace_id"])
    assert not root.parent
    assert story(traced.db, quiet)["trace_id"] == unsampled
    assert not any(span.trace_id == unsampled for span in traced.collector.spans)


def test_every_line_of_the_log_is_json_and_a_requests_has_its_ids(traced):
    traced.wait_for(traced.run.victim)
    lines = [json.loads(line) for line in traced.log.splitlines()]
    assert {line["process"] for line in lines} == {"node", "engine", "scheduler"}
    [line] = [line for line in lines if line.get("request_id") == traced.run.victim]
    assert line["trace_id"] == traced.run.victim_trace
    assert (line["outcome"], line["preemptions"]) == ("aborted", 1)
    assert "secret" not in traced.log


@pytest.fixture
def environment():
    """The real one, since the SDK has imported it by name."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield os.environ


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "mine"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_tracing_is_off_unless_asked_for(environment, variables):
    environment.update(variables)
    assert tracing.from_environment("test") is None


@pytest.mark.parametrize(
    ("variables", "ignored"),
    [
        ({"TRACES_EXPORTER": "zipkin"}, "'zipkin' in OTEL_TRACES_EXPORTER"),
        ({"TRACES_EXPORTER": "console, OTLP"}, "'console' in OTEL_TRACES_EXPORTER"),
        ({"SDK_DISABLED": "yes"}, "OTEL_SDK_DISABLED"),
        ({"EXPORTER_OTLP_PROTOCOL": "http/json"}, "OTEL_EXPORTER_OTLP_PROTOCOL"),
        ({"EXPORTER_OTLP_TRACES_COMPRESSION": "zstd"}, "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION"),
        ({"EXPORTER_OTLP_TIMEOUT": "10s"}, "OTEL_EXPORTER_OTLP_TIMEOUT"),
        ({"BSP_MAX_QUEUE_SIZE": "-1"}, "OTEL_BSP_MAX_QUEUE_SIZE"),
        ({"ATTRIBUTE_VALUE_LENGTH_LIMIT": "1k"}, "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
        ({"EXPORTER_OTLP_PROTOCOL": "GRPC"}, None),
        ({"EXPORTER_OTLP_COMPRESSION": ""}, None),
        ({"EXPORTER_OTLP_COMPRESSION": "gzip", "EXPORTER_OTLP_TRACES_COMPRESSION": "none"}, None),
        ({"BSP_MAX_QUEUE_SIZE": "100"}, None),
    ],
    ids=str,
)
def test_no_odd_value_stops_the_export(environment, caplog, variables, ignored):
    environment.update({f"OTEL_{name}": value for name, value in variables.items()})
    with closing(Collector()) as collector:
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{collector.grpc_address}"
        with closing(tracing.from_environment("test")) as exporting:
            exporting.tracer.start_span("sent").end()
        assert eventually(lambda: collector.spans)[0].name == "sent"
    warnings = [message for message in caplog.messages if message.startswith("Ignoring")]
    assert len(warnings) == bool(ignored)
    assert all(ignored in message for message in warnings)


@pytest.mark.system
def test_a_scheduler_starts_whatever_the_variables_say(processes, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "jaeger")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many")  # the SDK reads it on import
    assert "WARNING scheduler: Ignoring 'jaeger'" in processes.scheduler().log


def test_a_collector_that_is_no_address_is_named(environment):
    environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:port"
    with pytest.raises(UserError, match="Check the OTEL_"):
        tracing.from_environment("test")


def test_grpc_without_tls_or_a_port_goes_to_port_80(environment):
    environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://collector/"
    with mock.patch("opentelemetry.exporter.otlp.proto.grpc.exporter.insecure_channel") as connect:
        tracing.from_environment("test").close()
    assert connect.call_args.args == ("collector:80",)


@pytest.mark.parametrize(
    ("given", "variable", "url", "protocol"),
    [
        ("127.0.0.1:4317", "ENDPOINT", "http://127.0.0.1:4317", "grpc"),
        ("https://127.0.0.1:4318", "ENDPOINT", "https://127.0.0.1:4318", "http/protobuf"),
        ("http://[::1]/v1/traces", "TRACES_ENDPOINT", "http://[::1]/v1/traces", "http/protobuf"),
    ],
)
def test_the_flag_takes_each_usual_form(environment, given, variable, url, protocol):
    export_telemetry(main.parse(["scheduler", "--otlp-traces-endpoint", given]).telemetry)
    assert environment[f"OTEL_EXPORTER_OTLP_{variable}"] == url
    assert otel_variables.protocol(url) == protocol


def test_about_one_decision_in_a_hundred_is_sampled_and_each_that_evicts(monkeypatch):
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    def sampled(evicts):
        with closing(tracing.Tracing("test", InMemorySpanExporter())) as exporting:
            return sum(bool(exporting.decision(step, step * 997, evicts)) for step in range(5000))

    assert 25 < sampled(evicts=False) < 75
    assert sampled(evicts=True) == 5000
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    assert sampled(evicts=True) == 0


@pytest.mark.system
def test_a_collector_that_never_answers_holds_up_nothing(processes, tiny_model, monkeypatch):
    for name, value in (("BSP_MAX_QUEUE_SIZE", 8), ("BSP_MAX_EXPORT_BATCH_SIZE", 4)):
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")  # far beyond the test's own limits
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        endpoint = f"127.0.0.1:{deaf.getsockname()[1]}"
        node = processes.serve(tiny_model, *ONE_SLOT, "--otlp-traces-endpoint", endpoint)
        assert [node.complete(max_tokens=2).status_code for _ in range(40)] == [200] * 40
        assert node.stop() == 0
    assert 1 <= node.log.count("Queue full") <= 2
    assert "Traceback" not in node.log


@pytest.mark.system
def test_otel_tui_shows_a_preempted_request_under_the_callers_trace(
    processes, tiny_model, tmp_path
):
    def tmux(*args):
        command = [needs.program("tmux"), "-S", tmp_path / "tmux", *args]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def screen_with(*texts):
        return eventually(lambda: all(text in tmux("capture-pane", "-p") for text in texts))

    port = free_port()
    listen = f"--host 127.0.0.1 --grpc {port} --http {free_port()} --disable-internal-metrics"
    tmux("new", "-d", "-x", "240", "-y", "70", f"exec {needs.program('otel-tui')} {listen}")
    viewer = psutil.Process(int(tmux("display", "-p", "#{pane_pid}")))
    try:
        eventually(lambda: port in {each.laddr.port for each in viewer.net_connections()})
        node = processes.serve(tiny_model, *ONE_SLOT, "--otlp-traces-endpoint", f"127.0.0.1:{port}")
        run = preempt(node)
        assert node.stop() == 0
        screen_with("llm_request", "kvplane-scheduler")

        # A key at a time, or a screen that lags would let the selection run past the victim.
        while run.victim_trace not in (shown := tmux("capture-pane", "-p")):
            tmux("send-keys", "Down")
            eventually(lambda: tmux("capture-pane", "-p") != shown)
        tmux("send-keys", "Enter")
        screen_with(run.victim_trace, "queue", "prefill", "decode", "preempted")
    finally:
        tmux("kill-server")
        with suppress(psutil.NoSuchProcess):  # it can outlive its terminal
            viewer.kill()


@pytest.mark.system
def test_a_routers_span_its_metrics_and_the_audit_agree_on_the_drafts(
    processes, tiny_model, monkeypatch, capsys
):
    scheduler = processes.scheduler()
    drafter = "--speculative-config", json.dumps({"model": str(tiny_model)}), "--async-scheduling"
    node = processes.node(tiny_model, *ONE_SLOT[:2], "--scheduler", scheduler.address, *drafter)
    with closing(Collector()) as collector:
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        traced = "--otlp-traces-endpoint", f"grpc://{collector.grpc_address}"
        router = processes.router(tiny_model, [node.grpc_address], scheduler.address, *traced)
        trace_id, headers = caller()
        eventually(lambda: router.ready().http.get("/health").status_code == 200)
        told = story(processes.db, post(router, headers, max_tokens=100).json()["id"])
        span = collector.wait_for("llm_request", trace_id)
    for name, metric in (
        ("drafted_tokens", "draft_tokens"),
        ("accepted_tokens", "accepted_tokens"),
    ):
        counted = [each.metric(f"vllm:spec_decode_num_{metric}_total") for each in (node, router)]
        assert counted == [told[name], span.attributes[f"kvplane.{name}"]]
        assert counted[0] == counted[1] > 0
    assert main.run(["audit", "verify", "--db", processes.db]) == 0
    assert main.run(["replay", "--db", processes.db]) == 0
    assert "Every step ran as recorded" in capsys.readouterr().out
