"""Each parameter, through the official client."""

import math
from contextlib import closing

import openai
import pytest

from support.openai_client import chat, complete, gathered
from support.processes import events, story

LONG_PROMPT = "Salted or not, this fills some blocks of KV, and has a few tokens to spare. " * 2


def tokens(client, **parameters):
    return complete(client, **parameters).choices[0].token_ids


def test_seeded_choices_differ_and_repeat(client):
    def drawn(**parameters):
        response = complete(client, temperature=1, **parameters)
        return [tuple(choice.token_ids) for choice in response.choices]

    first = drawn(n=3, seed=1)
    assert first == drawn(n=3, seed=1)
    assert first[:1] == drawn(seed=1)
    assert len({*first, *drawn(n=3, seed=2)}) == 6


def test_each_prompt_of_a_list_gets_its_own_choices_and_counts_once(client):
    options = {"temperature": 1, "seed": 5, "n": 2}
    together = complete(client, ["One", "And two"], **options)
    apart = [complete(client, prompt, **options) for prompt in ("One", "And two")]
    assert [choice.index for choice in together.choices] == [0, 1, 2, 3]
    assert [c.text for c in together.choices] == [c.text for one in apart for c in one.choices]
    prompts = [together.choices[at].prompt_token_ids for at in (0, 2)]
    usage = together.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, prompts)), 4 * 16)
    by_ids = complete(client, prompts, **options)
    assert [c.text for c in by_ids.choices] == [c.text for c in together.choices]


def test_streamed_choices_equal_whole_ones(client):
    options = {"n": 3, "temperature": 1, "seed": 2, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, ignore_eos=True, **options)
    streamed = gathered(chat(client, ignore_eos=True, stream=True, **options))
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, "length")
        assert [e.bytes for e in ours.logprobs.content] == [
            e.bytes for e in theirs.logprobs.content
        ]


def test_one_bad_prompt_starts_none(node, client):
    before = node.metric("vllm:prompt_tokens_total")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        complete(client, [[5], [5] * 32_000])
    used = complete(client, [7, 7]).usage.prompt_tokens
    assert node.metric("vllm:prompt_tokens_total") == before + used


def test_choices_that_do_not_all_fit_the_queue_all_end(node):
    with closing(node.stream()), closing(node.stream()), closing(node.stream()):
        response = node.complete(n=4, max_tokens=30_000, ignore_eos=True)
    assert response.status_code == 429
    last = response.headers["x-request-id"] + "-3"
    assert story(node.db, last)["outcome"] == "shed"


def test_a_client_that_leaves_ends_every_choice(node):
    with closing(node.stream(n=3)) as response:
        response_id = next(events(response))["id"]
    assert [story(node.db, f"{response_id}-{at}")["outcome"] for at in (1, 2)] == ["aborted"] * 2


def test_chat_logprobs_spell_the_content_and_rank_the_alternatives(client):
    options = {"ignore_eos": True, "skip_special_tokens": False, "max_tokens": 40}
    [choice] = chat(client, logprobs=True, top_logprobs=3, **options).choices
    entries = choice.logprobs.content
    spelled = bytes(byte for entry in entries for byte in entry.bytes)
    assert (len(entries), spelled.decode(errors="replace")) == (40, choice.message.content)
    for entry in entries:
        best, second, third = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert 0 > best.logprob >= second.logprob >= third.logprob
    [plain] = chat(client, logprobs=True, max_tokens=1).choices
    assert plain.logprobs.content[0].top_logprobs == []


def test_completion_logprobs_have_the_drawn_token_and_its_place_in_the_text(client):
    options = {"temperature": 2, "seed": 1, "guided_regex": "[a-z]{30}", "max_tokens": 40}
    [choice] = complete(client, logprobs=0, **options).choices
    scored = choice.logprobs
    assert "".join(scored.tokens) == choice.text
    assert all(map(choice.text.startswith, scored.tokens, scored.text_offset))
    pairs = zip(scored.tokens, scored.token_logprobs, strict=True)
    assert scored.top_logprobs == [dict([pair]) for pair in pairs]
    [by_id] = complete(client, logprobs=0, return_tokens_as_token_ids=True, **options).choices
    assert by_id.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]


def test_echo_scores_a_prompt_as_it_was_scored_when_it_was_drawn(client):
    [drawn] = complete(client, logprobs=1, max_tokens=40).choices
    prompt = drawn.prompt_token_ids + drawn.token_ids
    response = complete(client, prompt, echo=True, logprobs=1, max_tokens=0)
    scores = response.choices[0].logprobs.token_logprobs
    assert (len(scores), scores[0], response.usage.completion_tokens) == (len(prompt), None, 0)
    assert scores[-40:] == pytest.approx(drawn.logprobs.token_logprobs, abs=1e-3)
    assert response.choices[0].text.startswith("Hello")


def test_echo_puts_the_prompt_before_the_text_once(client):
    expected = "Hello" + complete(client).choices[0].text
    assert complete(client, echo=True).choices[0].text == expected
    assert "".join(c.choices[0].text for c in complete(client, echo=True, stream=True)) == expected


def test_a_chat_echoes_the_message_that_it_continues(client):
    options = {"continue_final_message": True, "ignore_eos": True}
    expected = "So" + chat(client, HALF, **options).choices[0].message.content
    whole, chunks = (chat(client, HALF, echo=True, stream=s, **options) for s in (False, True))
    assert [r.choices[0].message.content for r in (whole, gathered(chunks))] == [expected] * 2


def test_prompt_logprobs_have_vllms_shape_on_both_routes(client):
    answer = chat(client, prompt_logprobs=2, max_tokens=1)
    prompt = answer.prompt_token_ids
    [choice] = complete(client, prompt, prompt_logprobs=2, echo=True, logprobs=0).choices
    expected = pytest.approx(choice.logprobs.token_logprobs[1 : len(prompt)], abs=1e-3)
    for first, *rest in (answer.prompt_logprobs, choice.prompt_logprobs):
        own = [entries[str(token)] for token, entries in zip(prompt[1:], rest, strict=True)]
        assert (first, [entry["logprob"] for entry in own]) == (None, expected)
        assert [e["decoded_token"] for e in own] == choice.logprobs.tokens[1 : len(prompt)]
        assert all({e["rank"] for e in entries.values()} - {None} == {1, 2} for entries in rest)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}]
)
def test_a_penalty_lessens_repeats(client, penalty):
    plain, penalised = (tokens(client, max_tokens=150, **extra) for extra in ({}, penalty))
    assert len(set(penalised)) > 1.2 * len(set(plain))


def test_logit_bias_forces_a_token_or_bans_it(client):
    assert tokens(client, logit_bias={"77": 100}) == [77] * 16
    favourite = tokens(client)[0]
    assert favourite not in tokens(client, logit_bias={str(favourite): -100})


def test_min_p_keeps_only_tokens_near_the_likeliest(client):
    def worst_ratio(min_p):
        [choice] = complete(client, temperature=1, seed=1, min_p=min_p, logprobs=1).choices
        return min(
            math.exp(min(top.values()) - max(top.values())) for top in choice.logprobs.top_logprobs
        )

    assert worst_ratio(0) < 0.5 <= worst_ratio(0.5)


def test_min_tokens_puts_off_the_end_token(client):
    options = {"logit_bias": {"0": 100}, "ignore_eos": False}
    assert tokens(client, **options) == [0]
    assert tokens(client, min_tokens=5, **options).index(0) == 5


def test_min_tokens_puts_off_a_stop_string_and_the_audit_agrees(node, client):
    [z] = node.http.post("/tokenize", json={"prompt": "Z"}).json()["tokens"]
    response = complete(client, logit_bias={str(z): 100}, stop="ZZ", min_tokens=5)
    assert (response.choices[0].text, response.usage.completion_tokens) == ("ZZZZ", 6)
    assert story(node.db, response.id)["output_tokens"] == 6


def test_a_stop_token_or_string_is_named_and_shown_only_on_request(client):
    def ended(**parameters):
        [choice] = complete(client, guided_regex="1234567", **parameters).choices
        return choice.text, choice.finish_reason, choice.stop_reason

    assert ended(stop=["9", "45"]) == ("123", "stop", "45")
    assert ended(stop="45", include_stop_str_in_output=True) == ("12345", "stop", "45")
    plain = complete(client).choices[0].token_ids
    [choice] = complete(client, stop_token_ids=[plain[3]]).choices
    assert (choice.token_ids, choice.stop_reason) == (plain[: plain.index(plain[3]) + 1], plain[3])


def test_special_tokens_show_on_request_and_can_then_stop_it(client):
    def text(**parameters):
        [choice] = complete(client, logit_bias={"2": 100}, max_tokens=3, **parameters).choices
        return choice.text, choice.finish_reason

    assert text(stop="><") == ("", "length")
    assert text(skip_special_tokens=False) == ("<|user|>" * 3, "length")
    assert text(skip_special_tokens=False, stop="><") == ("<|user|", "stop")


def test_max_completion_tokens_overrides_max_tokens(client):
    response = chat(client, max_completion_tokens=3, max_tokens=9, ignore_eos=True)
    assert response.usage.completion_tokens == 3


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
HALF = [{"role": "developer", "content": "a"}, {"role": "assistant", "content": "So"}]


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        ([{"role": "user", "content": PARTS}], {}, "<|user|>a\nb<|end|><|assistant|>"),
        (HALF, {"add_generation_prompt": False}, "<|system|>a<|end|><|assistant|>So<|end|>"),
        (HALF, {"continue_final_message": True}, "<|system|>a<|end|><|assistant|>So"),
    ],
)
def test_a_chat_runs_the_prompt_that_tokenize_shows(node, client, messages, options, expected):
    counted = node.http.post("/tokenize", json={"messages": messages} | options).json()
    assert counted["tokens"] == chat(client, messages, **options).prompt_token_ids
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 32000)
    text = node.http.post("/detokenize", json={"tokens": counted["tokens"]}).json()
    assert text == {"prompt": expected}


def test_tokenize_names_its_tokens_and_refuses_what_is_unclear(node):
    named = node.http.post("/tokenize", json={"prompt": "etZ", "return_token_strs": True})
    assert named.json()["token_strs"] == ["et", "Z"]
    assert node.http.post("/tokenize", json={}).status_code == 400
    assert node.http.post("/tokenize", json={"prompt": "", "model": "x"}).status_code == 404
    assert node.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_truncation_keeps_the_end_of_the_prompt(client):
    [choice] = complete(client, [5, 6, 7, 8], truncate_prompt_tokens=2).choices
    assert choice.prompt_token_ids == [7, 8]


def test_usage_comes_last_or_with_every_chunk(client):
    def counts(**options):
        chunks = complete(client, stream=True, stream_options=options)
        return [chunk.usage and chunk.usage.completion_tokens for chunk in chunks]

    assert not any(counts())
    *chunks, last = counts(include_usage=True)
    assert (any(chunks), last) == (False, 16)
    rising = counts(include_usage=True, continuous_usage_stats=True)
    assert (sorted(rising), rising[-2:]) == (rising, [16, 16])


def test_only_requests_with_the_same_salt_share_the_cache(client):
    def cached(**salt):
        return complete(client, LONG_PROMPT, **salt).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(cache_salt="a"), cached(cache_salt="b")] == [0, 0, 0]
    assert cached(cache_salt="a") == cached() >= 96


def test_preemption_changes_nothing_that_a_client_sees(node, client):
    options = {"temperature": 1, "seed": 11, "max_tokens": 900, "logprobs": 0, "priority": 9}
    options |= {"frequency_penalty": 0.1, "repetition_penalty": 1.2}
    options |= {"guided_regex": "([a-z]{4}[0-9]){120}=END=[a-z]*", "stop": "=END="}
    calm = complete(client, cache_salt="calm", **options)
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for attempt in range(20):  # it may end before an urgent request arrives
        with closing(node.stream(priority=0)):
            chunks = []
            for chunk in complete(client, cache_salt=f"storm {attempt}", **options):
                if len(chunks) in (0, 5):
                    node.complete(priority=0, max_tokens=2)
                chunks.append(chunk)
        if story(node.db, chunk.id)["preemptions"]:
            break
    else:
        pytest.fail("the request was never preempted")
    [expected], parts = calm.choices, [chunk.choices[0] for chunk in chunks[:-1]]
    assert "".join(part.text for part in parts) == expected.text
    assert (parts[-1].stop_reason, chunks[-1].usage) == ("=END=", calm.usage)
    scores = [score for part in parts for score in part.logprobs.token_logprobs]
    assert scores == pytest.approx(expected.logprobs.token_logprobs, abs=1e-3)
