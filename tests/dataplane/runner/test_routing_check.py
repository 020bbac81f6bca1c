"""The start-up check of a model with experts: sound kernels pass it, and faulty ones do not."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import torch

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.runner import routing_check
from kvplane.dataplane.runner.routing_check import check_routing
from kvplane.dataplane.runner.self_check import check_cpu
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.formats import Q5_K
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import Activation, Experts, Routing
from support.tiny_model import FAMILIES, build_tiny_model


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Its routing has everything: groups, a bias for the choice, and a scale."""
    return read_config(build_tiny_model(tmp_path_factory.mktemp("glm"), **FAMILIES["glm4 moe"]))


def with_mixture(config, **changes):
    layer = config.layers[-1]
    return msgspec.structs.replace(
        config, layers=(replace(layer, mlp=replace(layer.mlp, **changes)),)
    )


def quantised(config, format):
    cuts = config.tensors().items()
    names = (name for name, cut in cuts if len(cut.shape) == 2 and not cut.delicate)
    return config.with_formats(dict.fromkeys(names, format))


class Altered(CpuKernels):
    """It runs the operations that `alter` gives in place of each mixture."""

    def __init__(self, alter):
        super().__init__()
        self._alter = alter

    def prepare(self, operations):
        parts = (self._alter(op) if isinstance(op, Experts) else [op] for op in operations)
        return super().prepare([operation for part in parts for operation in part])


def rerouted(op, **changes):
    return [replace(op, routing=replace(op.routing, **changes))]


def with_the_first_expert_for_the_last(op):
    return [replace(op, down=replace(op.down, each=(*op.down.each[:-1], op.down.each[0])))]


FAULTS = {
    "softmax": lambda op: rerouted(op, sigmoid=False),
    "not renormalised": lambda op: rerouted(op, renormalise=False),
    "no groups": lambda op: rerouted(op, groups=1, chosen_groups=1),
    "no bias": lambda op: [replace(op, choice_bias=None)],
    "no scales": lambda op: [replace(op, scales=None)],
    "no norm": lambda op: [replace(op, norm=None)],
    "clamped": lambda op: [replace(op, activation=Activation.CLAMPED)],
    "a wrong expert": with_the_first_expert_for_the_last,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_even_with_quantised_weights(glm, fault):
    with pytest.raises(KernelError, match="differ from the reference's"):
        check_cpu(Altered(FAULTS[fault]), quantised(glm, Q5_K), torch.bfloat16, 16)


def test_dropping_the_weakest_of_many_choices_is_caught(glm):
    config = with_mixture(glm, experts=128, routing=Routing(chosen=10), choice_bias=False)
    with pytest.raises(KernelError, match="mixtures of 10 of 128 experts differ"):
        check_routing(Altered(lambda op: rerouted(op, chosen=9)), config, torch.float16, "")


def test_tokens_near_a_tie_are_left_out():
    experts = SimpleNamespace(routing=Routing(chosen=2), choice_bias=None, scales=None)
    clear, tied, both_chosen = [3, 2, 1, 0], [3, 1 + 1e-6, 1, 0], [2, 2, 1, 0]
    logits = torch.tensor([clear, tied, both_chosen, tied[::-1]])
    assert routing_check._far_from_ties(experts, logits) == [0, 2]


def test_narrow_layers_that_magnify_rounding_pass(tmp_path):
    config = read_config(build_tiny_model(tmp_path, **FAMILIES["qwen3 moe"]))
    assert check_cpu(CpuKernels(), quantised(config, Q5_K), torch.bfloat16, 16) is None


def test_only_two_experts_are_built_at_full_width_and_both_are_chosen(glm):
    miniature = with_mixture(glm, experts=384).miniature(10)
    assert miniature.layers[0].mlp.routing.chosen == 2
    names = miniature.tensors()
    assert {name.split(".")[5] for name in names if ".mlp.experts." in name} == {"0", "1"}
