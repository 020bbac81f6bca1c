"""`--quantization` on a 16-bit checkpoint."""

import pytest
import torch

from kvplane.app.cli.main import parse
from kvplane.app.processes.preparing import prepare
from kvplane.common.access import Access
from kvplane.dataplane.models.quantisation.flag import ROUNDINGS
from kvplane.dataplane.models.weights.rounding import rounded
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.kernels import weights
from kvplane.kernels.reference.backend import ReferenceKernels
from support.shards import logits_on

REFERENCE = ReferenceKernels(torch.device("cpu"))
NORMAL = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


# Without its search, int4 errs by 0.086.
@pytest.mark.parametrize(("name", "most"), [("int8", 0.006), ("fp8", 0.028), ("int4", 0.082)])
@pytest.mark.parametrize("size", [1e-2, 1e3])
def test_rounding_errs_as_little_as_its_bits_allow(name, most, size):
    plain = NORMAL * size
    plain[0] = 0
    restored = rounded(plain, ROUNDINGS[name].layers).dequantised()
    assert plain[1:].equal(NORMAL[1:] * size)
    assert not restored[0].any()
    assert error(restored, plain) < most


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_stays_on_the_device_of_the_weights(name):
    planes = rounded(NORMAL.to("meta"), ROUNDINGS[name].layers).planes
    assert all(plane.is_meta for plane in planes.values())


@pytest.mark.parametrize(("name", "most"), [("int8", 0.04), ("fp8", 0.2), ("int4", 0.5)])
def test_any_number_of_workers_round_alike(family_model, monkeypatch, name, most):
    folder = family_model("qwen2")  # Its MLP has three and a half groups.
    whole = logits_on(1, folder, REFERENCE, name)
    assert most / 10 < error(whole, logits_on(1, folder, REFERENCE)) < most
    monkeypatch.setattr(weights, "WEIGHTS_AT_ONCE", 3000)
    torch.testing.assert_close(logits_on(4, folder, REFERENCE, name), whole, atol=1e-4, rtol=0)


def test_the_log_and_the_audit_tell_what_was_rounded(family_model, tmp_path):
    folder = family_model("llama")
    runner = ModelRunner(folder, quantization="int4", device="cpu", kernels="reference")
    assert "weights 62% int4 in groups of 32 and 38% int8 in groups of 32" in runner.description

    def revision(*flags):
        settings = parse(["serve", str(folder), *flags])
        return prepare(settings, scheduler="", access=Access(), spool=tmp_path).revision

    assert revision("-q", "int4") == f"{revision()}+int4"
