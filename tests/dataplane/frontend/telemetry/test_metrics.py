"""The real engine's reports, fed to the metrics as a node's front end does."""

import os
import time
from contextlib import closing
from copy import deepcopy

import prometheus_client
import pytest

from kvplane.dataplane.audit import spool
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.engine.records.reporter import Reporter
from kvplane.dataplane.frontend.auth.caller import identify
from kvplane.dataplane.frontend.auth.credentials import Rights
from kvplane.dataplane.frontend.request import GenerationRequest
from kvplane.dataplane.frontend.streams import TokenStream
from kvplane.dataplane.frontend.telemetry.metrics import Histogram, Metrics
from kvplane.dataplane.frontend.telemetry.traces import callers_trace_id
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Ready
from support.processes import eventually, free_port
from support.recording import eventful_world, record
from support.world import CLASSES, MS, Guesser, World, picture

VLLM = """
    num_requests_waiting num_requests_running kv_cache_usage_perc cache_config_info prompt_tokens
    generation_tokens request_success num_preemptions prefix_cache_queries prefix_cache_hits
    admission_rejections time_to_first_token_seconds inter_token_latency_seconds
    request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds
    request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds
    request_prompt_tokens request_generation_tokens spec_decode_num_drafts mm_cache_queries
    spec_decode_num_draft_tokens spec_decode_num_accepted_tokens mm_cache_hits
"""


class Watched:
    def __init__(self, classes=CLASSES, **settings):
        self.world = World(classes=classes, prefix_caching=False, **settings)
        self.world.now = MS
        self.metrics, self._reporter, self._in_flight = (
            Metrics("m", {}),
            Reporter(self.world.engine),
            {},
        )
        self.metrics.note_ready(Ready(16, 3, frozenset(), 2, 8, 4, classes))

    def submit(self, prompt_tokens, max_tokens, **fields):
        submission = self.world.submit([0] * prompt_tokens, max_tokens, **fields).submission
        request = GenerationRequest(prompt="", caller=identify(Rights(), ()))
        self._in_flight[submission.id] = TokenStream(request, submission, str, print, print)
        return self._in_flight[submission.id]

    def step(self, count=1, recorded=True):
        for _ in range(count):
            report = self._reporter.report(self.world.step(), recorded)
            self.metrics.note_report(report, self._in_flight)
            for request_id, token in zip(report.yielded, report.tokens, strict=True):
                self._in_flight[request_id].note_token(token, time.monotonic_ns())
            for end in report.ends:
                self.metrics.note_end(end, self._in_flight.pop(end.id))

    def samples(self):
        return [sample for family in self.metrics.registry.collect() for sample in family.samples]

    def __call__(self, name, *labels):
        """The series that are not 0, by the values of these labels; or else the one value."""
        found = [sample for sample in self.samples() if sample.name == name]
        if not labels:
            [sample] = found
            return sample.value
        return {" ".join(s.labels[label] for label in labels): s.value for s in found if s.value}


def test_every_name_of_vllms_has_a_series_before_any_request():
    families = {family.name for family in Watched().metrics.registry.collect() if family.samples}
    assert {f"vllm:{name}" for name in VLLM.split()} <= families


def test_the_queue_is_counted_by_classes_that_are_copies():
    """They come from another process."""
    for classes in CLASSES, deepcopy(CLASSES):
        watched = Watched(classes, max_num_seqs=1)
        watched.submit(4, 4)
        watched.submit(4, 4, priority=7)
        watched.step()
        assert watched("kvplane:queue_depth", "class") == {"patient": 1}


def test_an_eviction_shows_in_the_queue_the_verdicts_and_the_times():
    watched = Watched(max_num_seqs=1)
    watched.submit(4, 4, priority=7)
    watched.step(2)
    watched.submit(4, 3)
    watched.step()
    assert watched("kvplane:queue_depth", "class") == {"patient": 1}
    watched.step(4)
    assert watched("kvplane:queue_depth", "class") == {}
    verdicts = watched("kvplane:verdicts_total", "verdict", "reason")
    assert verdicts.keys() == {"granted ", "preempted no_slot", "deferred no_slot"}
    assert verdicts["preempted no_slot"] == watched("vllm:num_preemptions_total") == 1
    counted = ("time_to_first_token", "inter_token_latency")
    assert [watched(f"vllm:{name}_seconds_count") for name in counted] == [2, 5]
    # The victim has its tokens at 0, 1, 5 and 6 ms, and the other at 0, 1 and 2 ms.
    assert watched("vllm:request_decode_time_seconds_sum") == pytest.approx(0.008)
    assert watched("vllm:request_time_per_output_token_seconds_sum") == pytest.approx(0.003)
    assert watched("kvplane:attainment_total", "class", "result") == {
        "quick met": 1,
        "patient met": 1,
    }


def test_drafts_are_counted_as_in_vllm_and_a_step_ends_one_pause():
    watched = Watched(drafter=Guesser("+1-0", most_tokens=3), eager=True, kv_blocks=20)
    stream = watched.submit(2, 12)
    while watched.world.live.unended:
        watched.step()
    drafts = [each for turn in watched.world.turns for each in turn.drafts if each.drafted]
    accepted = [each.accepted for each in drafts]
    assert {0, 1} < set(accepted)
    names = ("drafts", "draft_tokens", "accepted_tokens")
    counted = [watched(f"vllm:spec_decode_num_{name}_total") for name in names]
    assert counted == [len(drafts), sum(each.drafted for each in drafts), sum(accepted)]
    by_position = watched("vllm:spec_decode_num_accepted_tokens_per_pos_total", "position")
    assert by_position == {str(at): sum(n > at for n in accepted) for at in range(max(accepted))}
    assert watched("vllm:generation_tokens_total") == len(stream.tokens) == 12
    assert watched("vllm:inter_token_latency_seconds_count") == watched("kvplane:steps_total") - 1


def test_an_image_that_is_not_encoded_again_is_a_hit():
    watched = Watched(encoder_budget=4, encoder_cache=8)
    for second in (2, 3):
        watched.submit(6, 1, images=(picture(0, 2, 1), picture(2, 3, second)))
        watched.step(3)
    assert (watched("vllm:mm_cache_queries_total"), watched("vllm:mm_cache_hits_total")) == (4, 1)
    assert [watched(f"kvplane:encoded_{name}_total") for name in ("spans", "tokens")] == [3, 8]


def test_an_eviction_for_blocks_says_so():
    watched = Watched(kv_blocks=6)
    watched.submit(8, 4, priority=1)
    watched.step()
    watched.submit(8, 2)
    watched.step()
    assert watched("kvplane:verdicts_total", "verdict", "reason")["preempted no_blocks"] == 1


def test_a_client_that_gives_up_after_its_target_is_a_miss_and_a_mistake_is_not():
    watched = Watched(max_num_seqs=1)
    running, late, gives_up, leaves = (watched.submit(2, 8) for _ in range(4))
    watched.submit(99, 1)
    watched.world.live.abort(leaves.id)
    watched.step(5)
    watched.world.live.abort(gives_up.id)
    watched.step(11)
    assert len(running.tokens) == len(late.tokens) == 8
    assert watched("kvplane:attainment_total", "result") == {"met": 1, "missed": 2}
    assert watched("kvplane:requests_total", "outcome") == {"length": 2, "aborted": 2, "refused": 1}
    assert watched("vllm:request_success_total", "finished_reason") == {"length": 2, "abort": 2}


@pytest.mark.parametrize(
    ("bounds", "priority", "reason"),
    [
        (QueueBounds(max_num_queued_reqs=1), 1, "max_num_queued_reqs"),
        (QueueBounds(max_num_queued_reqs=1), 0, "displaced"),
        (QueueBounds(max_num_queued_tokens=3), 1, "max_num_queued_tokens"),
        (QueueBounds(max_num_queued_reqs_per_tenant=1), 1, "max_num_queued_reqs_per_tenant"),
        (QueueBounds(queue_timeout_ns=MS), 1, "queue_timeout"),
    ],
)
def test_each_bound_is_a_reason_of_its_own(bounds, priority, reason):
    watched = Watched(max_num_seqs=1, bounds=bounds)
    watched.submit(2, 8, priority=1)
    watched.submit(2, 8, priority=priority)
    watched.step(2)
    assert watched("vllm:admission_rejections_total", "reason") == {reason: 1}
    assert watched("kvplane:requests_total", "class", "outcome") == {"steady shed": 1}


def test_clients_cannot_add_series():
    watched = Watched()
    before = len(watched.samples())
    for number in range(-20, 20):
        watched.submit(2, 1, priority=number * 1000, tenant=f"t{number}")
        watched.submit(2, 1, service_tier=f"tier{number}")
    watched.step()
    assert watched("kvplane:queue_depth", "class") == {"quick": 17, "patient": 19}
    watched.step(10)
    assert len(watched.samples()) == before


def test_lost_entries_in_a_row_are_one_gap():
    watched = Watched()
    for recorded in (True, False, False, True, False):
        watched.step(recorded=recorded)
    assert watched("kvplane:audit_lost_entries_total") == 3
    assert watched("kvplane:audit_gaps_total") == 2


def test_the_audits_lag_is_the_age_of_the_oldest_segment_that_no_scheduler_took(tmp_path):
    record(tmp_path, eventful_world().turns)
    files = spool.segments(tmp_path)
    os.utime(files[0], (0, time.time() - 600))
    watched = Watched()
    with closing(Shipper(tmp_path, f"127.0.0.1:{free_port()}")) as shipper:
        watched.metrics.watch_audit(shipper)
        assert 600 <= eventually(lambda: watched("kvplane:audit_lag_seconds")) < 900
        size = eventually(lambda: watched("kvplane:audit_spool_bytes"))
    assert size == sum(file.stat().st_size for file in files)


def test_a_callers_trace_id_is_read_without_an_exporter():
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    for header, expected in ((f"00-{trace_id}-00f067aa0ba902b7-01", trace_id), ("junk", "")):
        assert callers_trace_id(identify(Rights(), [("traceparent", header)])) == expected


def test_a_histogram_reads_as_the_librarys_own():
    ours, registry = (
        Histogram("h", "Gaps.", {"a": "b"}, [0.5, 1e6]),
        prometheus_client.CollectorRegistry(),
    )
    theirs = prometheus_client.Histogram("h", "Gaps.", ["a"], registry=registry, buckets=[0.5, 1e6])
    for value, times in ((0.5, 3), (0.75, 1), (2e6, 2)):
        ours.observe(value, times)
        for _ in range(times):
            theirs.labels("b").observe(value)
    [made], [wanted] = ours.collect(), registry.collect()
    assert made.samples == [each for each in wanted.samples if each.name != "h_created"]
