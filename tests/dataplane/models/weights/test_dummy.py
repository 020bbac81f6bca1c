"""The random weights of `--load-format dummy`."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.dummy import dummy_weights
from kvplane.dataplane.models.weights.shard import split
from kvplane.dataplane.runner.interface import Batch
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.kernels.weights import format_of
from support.formats import FORMATS

CPU = torch.device("cpu")


def taken(whole, cut):
    return torch.cat([whole[tuple(slice(r.start, r.stop) for r in piece)] for piece in cut.pieces])


@pytest.mark.parametrize(
    ("family", "dtype", "layers"), [("llama", "float16", 80), ("gemma3", "bfloat16", 13)]
)
def test_a_config_alone_gives_logits_of_a_usual_size(family_model, tmp_path, family, dtype, layers):
    shutil.copy(family_model(family) / "config.json", tmp_path)
    runner = ModelRunner(
        tmp_path,
        load_format="dummy",
        dtype=dtype,
        device="cpu",
        kernels="reference",
        hf_overrides={"num_hidden_layers": layers},
    )
    table = range(len(runner.footprint.windows))
    runner.allocate(len(table))
    batch = Batch(token_ids=[5, 6, 7], starts=[0], lengths=[3], block_tables=[table], scored=[2])
    assert 0.5 < runner.logits(batch).float().std() < 2


def test_workers_hold_shards_of_one_model(family_model):
    config = read_config(family_model("llama"))
    (unsplit,) = split(config, 1)
    read_whole = dummy_weights(unsplit, torch.float32, CPU)
    wholes = {name: read_whole(name, cut.shape) for name, cut in unsplit.cuts.items()}
    assert len({whole.flatten()[0].item() for whole in wholes.values()}) == len(wholes)
    for shard in split(config, 3):
        read = dummy_weights(shard, torch.float32, CPU)
        for name, cut in reversed(shard.cuts.items()):
            expected = taken(wholes[name], cut)
            part = read(name, expected.shape)
            assert torch.equal(part, expected)
            assert part.untyped_storage().nbytes() == part.nbytes


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_workers_hold_shards_of_one_quantised_model(family_model, format):
    names = "model.layers.0.self_attn.o_proj.weight", "lm_head.weight"
    config = replace(read_config(family_model("llama")), formats=dict.fromkeys(names, format))
    shard = split(config, 2)[1]
    for name in names:
        cut = shard.cuts[name]
        whole = dummy_weights(split(config, 1)[0], torch.float32, CPU)(name, cut.shape)
        expected = taken(whole.dequantised(), cut)
        part = dummy_weights(shard, torch.float32, CPU)(name, expected.shape)
        assert format_of(part) == shard.config.formats[name]
        assert part.dequantised().equal(expected)
