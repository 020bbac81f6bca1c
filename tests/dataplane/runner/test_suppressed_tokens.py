"""`suppress_tokens` of generation_config.json, which Gemma 4 12B depends on."""

import json
import math
import shutil

import pytest

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, PromptStretch
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.thread_workers import ThreadWorker

PROMPT = [5, 6, 7]


def prompt_on(runner):
    runner.allocate(1)
    batch = Batch()
    batch.add(PROMPT, 0, [0], SamplingParams(temperature=0))
    return batch


@pytest.mark.parametrize(("kernels", "workers"), [("reference", 1), ("cpu", 1), ("reference", 2)])
def test_they_are_never_drawn_but_a_prompt_may_have_them(
    kernels, workers, tiny_model, tmp_path, monkeypatch
):
    plain = ModelRunner(tiny_model, device="cpu", kernels="reference")
    best, second = plain.logits(prompt_on(plain))[0].topk(2).indices.tolist()
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    suppressed = [best, PROMPT[1], plain.vocab_size]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))

    options = {"device": "cpu", "kernels": kernels, "tensor_parallel_size": workers}
    remotes = [ThreadWorker(monkeypatch, folder, 16, **options) for _ in range(1, workers)]
    runner = ModelRunner(folder, remotes=remotes, **options)
    batch = prompt_on(runner)
    batch.prompt_stretches[0] = PromptStretch(0, PROMPT[1:], alternatives=0)
    runner.forward(batch)
    runner.sample(batch)
    output = runner.collect()
    assert output.tokens == [second]
    assert -math.inf < output.prompt_logprobs[0][0].logprob < -1000
