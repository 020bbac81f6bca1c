import hashlib
import io
import json
import zipfile

import grpc
import pytest
import tokenizers
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from support.processes import eventually, story

PROMPT = [40, 50, 60, 70]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def engine(node):
    with grpc.insecure_channel(node.grpc_address) as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


@pytest.fixture
def generate(engine):
    def generate(request_id="", prompt=PROMPT, stream=True, tenant="", timeout=100, **params):
        request = pb.GenerateRequest(
            request_id=request_id,
            tokenized={"input_ids": prompt},
            stream=stream,
            sampling_params=GREEDY | params,
        )
        return engine.Generate(request, timeout, metadata=[("x-kvplane-tenant", tenant)])

    return generate


def abort(engine, request_id, tenant=""):
    engine.Abort(pb.AbortRequest(request_ids=[request_id]), metadata=[("x-kvplane-tenant", tenant)])


def over_http(node, **body):
    answer = node.complete(PROMPT, **GREEDY | body, return_token_ids=True).json()
    return answer["choices"][0]


def test_a_stream_has_deltas_and_then_one_complete(node, generate):
    *chunks, last = call = list(generate("streamed", max_tokens=9))
    tokens = over_http(node, max_tokens=9)["token_ids"]
    assert [token for r in chunks for token in r.chunk.token_ids] == tokens
    assert [r.HasField("complete") for r in call].count(True) == 1
    complete = last.complete
    assert (complete.output_ids, complete.finish_reason) == (tokens, "length")
    assert (complete.prompt_tokens, complete.completion_tokens) == (4, 9)
    assert story(node.db, "streamed")["outcome"] == "length"


def test_without_streaming_each_choice_comes_whole_with_its_logprobs(generate):
    asked = {"n": 2, "temperature": 1, "seed": 5, "logprobs": 2, "prompt_logprobs": 1}
    call = generate(stream=False, max_tokens=6, **asked)
    first, second = sorted((r.complete for r in call), key=lambda complete: complete.index)
    assert (first.index, second.index) == (0, 1)
    assert first.output_ids != second.output_ids
    assert dict(call.trailing_metadata())["x-request-id"].startswith("cmpl-")
    chunks = [r.chunk for r in generate(max_tokens=6, **asked) if r.HasField("chunk")]
    streamed = [p for c in chunks if c.index == 1 for p in c.output_logprobs.token_logprobs]
    assert len(streamed) == 6
    assert list(second.output_logprobs.token_logprobs) == pytest.approx(streamed, abs=1e-4)
    assert [len(top.values) for top in second.output_logprobs.top_logprobs] == [2] * 6
    scored = first.input_logprobs
    assert scored.token_ids == PROMPT
    assert [entry.HasField("value") for entry in scored.token_logprobs] == [False, True, True, True]


def test_stops_are_matched_and_named(generate):
    [whole] = generate(stream=False, max_tokens=4)
    token = whole.complete.output_ids[2]
    [by_token] = generate(stream=False, stop_token_ids=[token])
    assert (by_token.complete.finish_reason, by_token.complete.matched_token_id) == ("stop", token)
    [by_string] = generate(stream=False, stop=["cd"], regex="abcdefgh", ignore_eos=False)
    assert (by_string.complete.finish_reason, by_string.complete.matched_stop_str) == ("stop", "cd")


def test_abort_ends_every_choice_and_leaves_the_call_open(node, engine, generate):
    call = generate("left", n=2)
    next(call)
    abort(engine, "left")
    ends = [(r.complete.index, r.complete.finish_reason) for r in call if r.HasField("complete")]
    assert ends == [(0, "abort"), (1, "abort")]
    abort(engine, "left")  # smg aborts finished requests too


def test_no_tenant_can_abort_another_by_taking_its_id(node, engine, generate):
    ours = generate("same", tenant="acme")
    next(ours)
    abort(engine, "same", tenant="globex")
    list(generate("same", tenant="globex", max_tokens=1))
    abort(engine, "same")  # as a gateway would, on behalf of globex
    list(generate(max_tokens=1))  # the engine has taken any abort by the time this is back
    assert node.metric("vllm:num_requests_running") == 1
    abort(engine, "same", tenant="acme")
    assert list(ours)[-1].complete.finish_reason == "abort"


def test_cancelling_before_any_response_aborts(node, engine, generate):
    call = generate("cancelled", stream=False)
    eventually(lambda: engine.GetLoads(pb.GetLoadsRequest()).loads[0].num_running_reqs)
    call.cancel()
    assert story(node.db, "cancelled")["outcome"] == "aborted"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"text": None}, "no prompt"),
        ({"text": None, "tokenized": {"input_ids": [2**32 - 1]}}, "vocabulary"),
        ({"sampling_params": {"max_tokens": 32000}}, "32000"),
        ({"sampling_params": {"n": 2**32 - 1}}, "n is"),
        ({"sampling_params": {"logprobs": -1}}, "logprobs"),
        ({"sampling_params": {"structural_tag": "{}"}}, "Cannot read structural_tag"),
        ({"extra_mm_inputs": [{}]}, "no audio and no video"),
        ({"text": None, "tokenized": {}, "media_refs": {"items": [{}]}}, "takes no images"),
        ({"kv_transfer_params_json": "{}"}, "transfers no KV"),
        ({"data_parallel_rank": 1}, "only rank 0"),
    ],
)
def test_what_cannot_run_is_refused_with_a_status_that_is_not_retried(engine, fields, complaint):
    with pytest.raises(grpc.RpcError) as failure:
        list(engine.Generate(pb.GenerateRequest(**{"text": "Hi"} | fields)))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert complaint in failure.value.details()


def test_the_node_describes_itself(engine):
    model = engine.GetModelInfo(pb.GetModelInfoRequest())
    assert (model.served_model_name, model.max_context_length) == ("tiny", 32000)
    assert (model.vocab_size, model.eos_token_ids, model.model_type) == (320, [0], "llama")
    assert json.loads(model.default_sampling_params_json)["temperature"] == 1
    server = engine.GetServerInfo(pb.GetServerInfoRequest())
    assert (server.block_size, server.max_num_seqs, server.active_requests) == (16, 2, 0)
    assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
    with pytest.raises(grpc.RpcError, match=r"(?s)UNIMPLEMENTED.*no embeddings"):
        engine.Embed(pb.EmbedRequest())


def test_the_tokenizer_comes_as_a_zip_with_its_template(node, engine):
    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    tokenizer = tokenizers.Tokenizer.from_buffer(archive.read("tokenizer.json"))
    [choice] = node.complete("Hello there", return_token_ids=True).json()["choices"]
    assert tokenizer.encode("Hello there").ids == choice["prompt_token_ids"]
    assert "<|assistant|>" in json.loads(archive.read("tokenizer_config.json"))["chat_template"]


def test_load_is_polled_and_pushed(engine, generate):
    batches = engine.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest(), 100)
    calls = [generate() for _ in range(3)]
    pushed = next(b.load for b in batches if b.load.waiting_requests == 1 < b.load.running_requests)
    [polled] = engine.GetLoads(pb.GetLoadsRequest()).loads
    assert (polled.num_running_reqs, polled.num_waiting_reqs, polled.num_total_reqs) == (2, 1, 3)
    assert pushed.waiting_uncached_tokens == polled.num_waiting_uncached_tokens == len(PROMPT)
    assert 0 < polled.token_usage == polled.num_used_tokens / 32000
    for call in calls:
        call.cancel()
    loads = (batch.load for batch in batches)
    idle = next(load for load in loads if not load.token_usage + load.waiting_requests)
    assert (idle.prefill_pending_tokens, idle.HasField("engine_silence_ms")) == (0, False)


def test_a_subscriber_learns_the_cache_as_it_was_and_as_it_changes(engine, generate):
    before, after = list(range(100, 133)), list(range(200, 233))
    list(generate(prompt=before, max_tokens=1))
    request = common_pb2.SubscribeKvEventsRequest(start_sequence_number=41)
    batches = engine.SubscribeKvEvents(request, 100)
    numbers, prefixes = [], {}

    def read_until(prefix):
        while prefix not in prefixes.values():
            if (batch := next(batches)).load.load_only:
                assert batch.sequence_number == 41 + len(numbers)
                continue
            assert numbers or batch.events[0].HasField("cleared")
            numbers.append(batch.sequence_number)
            for stored in (event.stored for event in batch.events):
                tokens = prefixes.get(stored.parent_block_hash, [])
                for block in stored.blocks:
                    tokens = prefixes[block.block_hash] = [*tokens, *block.token_ids]

    read_until(before[:32])
    list(generate(prompt=after, max_tokens=1))
    read_until(after[:32])
    assert numbers == list(range(42, 42 + len(numbers)))
