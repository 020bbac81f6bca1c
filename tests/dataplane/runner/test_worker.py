"""Two workers on the CUDA back end, as under --tensor-parallel-size 2."""

from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch
from kvplane.kernels.cuda.program import CudaProgram
from support.cuda.steps import row_error
from support.cuda.workers import emulate, two_workers
from support.tiny_model import build_tiny_llama

GREEDY = SamplingParams(temperature=0)
TABLES = [[0, 1], [2, 3]]


@pytest.mark.system
def test_workers_replay_graphs_with_16_bit_sums_on_tokens_that_stay_on_the_device(
    tmp_path, monkeypatch
):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = build_tiny_llama(tmp_path / "model", dtype="float16", attention_bias=True, **shape)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    texts = [[5, 300, 17, 8, 250], [200, 3]]
    summed = emulate(monkeypatch)
    with two_workers(folder, tmp_path, monkeypatch) as runner:
        runner.allocate(4)
        runner.warm_up(16, 2, 16)
        summed.clear()
        eager = Mock()
        monkeypatch.setattr(CudaProgram, "_run", eager)
        batch = Batch(texts[0] + texts[1], [0, 0], [5, 2], TABLES, [GREEDY] * 2)
        for _ in range(3):
            expected = torch.stack([model(torch.tensor([text])).logits[0, -1] for text in texts])
            assert row_error(runner.logits(batch), expected) < 5e-3
            runner.forward(batch)
            runner.sample(batch)
            batch = Batch([-1, -2], list(map(len, texts)), [1, 1], TABLES, [GREEDY] * 2)
            for text, token in zip(texts, runner.collect().tokens, strict=True):
                text.append(token)
    assert summed == 6 * [torch.float32, *[torch.float16] * 4]
    eager.assert_not_called()
