"""The draft model guesses from a request's own tokens, whatever its side blocks held before.

Here a model drafts for itself, so a draft is right exactly if it is what plain decoding gives.
"""

import json
import math
import shutil
from array import array
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvplane.dataplane.drafting import draft_model
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, DraftAsk, SamplerState
from kvplane.dataplane.runner.model_runner import ModelRunner

BLOCK_SIZE = 4
BLOCKS = 64
PROMPT = [(7 * at * at + 3 * at) % 300 + 4 for at in range(50)]
GREEDY = SamplingParams(temperature=0)
TABLE = list(range(16))
NUMBERS = count()


def runner_of(target, draft, **options):
    config = SpeculativeConfig.of({"model": "a draft model"})
    return ModelRunner(
        target,
        draft_folder=draft,
        block_size=BLOCK_SIZE,
        kernels="reference",
        speculative_config=config,
        **options,
    )


def emptied(runner):
    runner.allocate(BLOCKS)
    runner.warm_up(16, 4, 64)
    runner.draft_model._worker._cache[:, :, :BLOCKS] = math.nan
    return runner


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return runner_of(tiny_model, tiny_model)


@pytest.fixture
def runner(loaded, monkeypatch):
    monkeypatch.setattr(draft_model, "LEAST_CHANCE", 0)  # a random model is never sure
    return emptied(loaded)


def state_of(tokens, how):
    return SamplerState(how, tokens, len(tokens), frozenset())


def plainly(runner, prompt, length=5, how=GREEDY):
    tokens = array("i", prompt)
    state = state_of(tokens, how)
    for _ in range(length):
        batch = Batch(states={0: state})
        batch.add(tokens.tolist(), 0, TABLE, how)
        runner.forward(batch)
        runner.sample(batch)
        tokens.extend(runner.collect().tokens)
    return tokens[len(prompt) :].tolist()


def ask(prompt, table=TABLE, how=GREEDY, number=None, scope=""):
    tokens = array("i", prompt)
    return DraftAsk(
        number=next(NUMBERS) if number is None else number,
        tokens=tokens,
        most=5,
        read=0,
        block_table=table,
        sampling=how,
        state=None if how.plain else state_of(tokens, how),
        scope=scope,
    )


def proposed(runner, *asks):
    """The drafts, and how many tokens were read for them."""
    drafter = runner.draft_model
    before = drafter.tokens_read
    return drafter.propose(asks), drafter.tokens_read - before


def test_it_draws_with_the_requests_noise_and_settings(runner):
    settings = [
        GREEDY,
        SamplingParams(1.3, top_k=50, seed=5),
        SamplingParams(seed=6, frequency_penalty=2.0, logit_bias=((9, 6.0),), bad_words=((9, 9),)),
    ]
    asks = [ask(PROMPT[row:], range(16 * row, 64), how) for row, how in enumerate(settings)]
    expected = [plainly(runner, each.tokens, how=each.sampling) for each in asks]
    assert proposed(runner, *asks)[0] == expected


@pytest.mark.parametrize(("accepted", "read"), [(0, 1), (3, 1), (5, 2)])
def test_it_keeps_what_was_accepted_and_forgets_the_rest(runner, accepted, read):
    number = next(NUMBERS)
    [draft], _ = proposed(runner, ask(PROMPT, number=number))
    tokens = [*PROMPT, *draft[:accepted], 11]
    assert proposed(runner, ask(tokens, number=number)) == ([plainly(runner, tokens)], read)


def test_a_block_that_took_the_place_of_its_own_is_read_anew(runner):
    number = next(NUMBERS)
    proposed(runner, ask(PROMPT, number=number), ask(PROMPT[::-1], range(16, 32)))
    for strange in (20, 40):  # one with another request's KV, and one that was never written
        table = [*TABLE[:4], strange, *TABLE[5:]]
        drafts = proposed(runner, ask(PROMPT, table, number=number))
        assert drafts == ([plainly(runner, PROMPT)], len(PROMPT) - 4 * BLOCK_SIZE)


def test_a_block_that_another_request_has_begun_to_fill_is_read_anew(runner):
    proposed(runner, ask(PROMPT))
    proposed(runner, ask([8, 9], [30, TABLE[2]]))
    drafts = proposed(runner, ask(PROMPT))
    assert drafts == ([plainly(runner, PROMPT)], len(PROMPT) - 2 * BLOCK_SIZE)


def test_a_shared_prefix_is_read_once_but_not_for_another_scope(runner):
    shared = 12 * BLOCK_SIZE
    twin = ask(PROMPT, [*TABLE[:12], 20, 21])
    drafts = proposed(runner, ask(PROMPT), twin)
    assert drafts == ([plainly(runner, PROMPT)] * 2, 2 * len(PROMPT) - shared)
    assert proposed(runner, ask(PROMPT, scope="another tenant"))[1] == len(PROMPT)


def test_a_draft_ends_where_the_model_is_unsure(loaded):
    sure = SamplingParams(temperature=0, logit_bias=((9, 30.0),))
    drafts, _ = proposed(emptied(loaded), ask(PROMPT), ask(PROMPT, range(16, 32), sure))
    assert drafts == [plainly(loaded, PROMPT, 1), [9] * 5]


def padded(model, folder, rows, **fields):
    """Its new rows of the head are twice the old ones, so they would often win."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat([tensors[name], 2 * tensors[name][:rows]])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= fields | {"vocab_size": config["vocab_size"] + rows}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_vocabularies_may_be_padded_and_the_context_shorter(runner, tiny_model, tmp_path):
    wider = padded(tiny_model, tmp_path / "wider", 256, max_position_embeddings=52)
    how = SamplingParams(seed=1, repetition_penalty=1.1)
    asks = ask(PROMPT, how=how), ask([*PROMPT, 5, 6, 7], range(16, 32))
    drafts, _ = proposed(emptied(runner_of(tiny_model, wider)), *asks)
    assert drafts == [plainly(runner, PROMPT, 3, how), []]
    drafts, _ = proposed(emptied(runner_of(wider, tiny_model)), ask([400, *PROMPT[:9]], how=how))
    assert drafts == [plainly(runner, [0, *PROMPT[:9]], how=how)]


def test_a_blocks_bytes_count_its_side_block_but_swaps_and_moves_do_not(tiny_model):
    runner = runner_of(tiny_model, tiny_model, kv_cache_memory_bytes=2**20)
    [own] = runner.shard_bytes
    assert runner.block_bytes == 2 * own
    assert runner.blocks_in_free_memory(16, 4) == 2**20 // (2 * own)
    assert runner.allocate_swap(2**-10) == 2**20 // own
