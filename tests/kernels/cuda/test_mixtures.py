"""Experts and their routing, against the reference in float32."""

import weakref
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from kvplane.kernels.cuda.experts import Batching
from kvplane.kernels.cuda.stacks import MULTIPLY_EXPERTS, stacked
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import (
    Activation,
    Add,
    AllReduce,
    Buffer,
    KeepSampled,
    Project,
    Routing,
)
from support.cuda.emulator import ORDERS, Emulator
from support.cuda.mixtures import EMULATED_FORMATS, VOCABULARY, Mixture, on_cuda, on_reference
from support.cuda.steps import never_waiting, row_error
from support.formats import FORMATS, random_weight

TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 2.5e-3}
"""Of a row's norm. A wrong choice of one expert errs by a hundred times as much."""

SMALL = Mixture(hidden=8, inner=8)

pytestmark = pytest.mark.usefixtures("_formats_built_together")


def tokens(count, first=0):
    return [(first + index) % VOCABULARY for index in range(count)]


def check(device, model, counts, dtype=torch.float16, graphs=False):
    ours = on_cuda(device, model, dtype, graphs)
    reference = on_reference(device, model, dtype)
    for step, count in enumerate(counts):
        ids = tokens(count, first=50 * step)
        assert row_error(ours(ids), reference(ids)) < TOLERANCE[dtype], count
    return ours


def check_each_batch_size(device, name, dtype):
    check(device, Mixture(experts=3, format=FORMATS.get(name), biases=True), (3, 20, 100), dtype)


@pytest.mark.parametrize(
    ("dtype", "name"), [(d, n) for d, names in EMULATED_FORMATS.items() for n in names], ids=str
)
def test_each_batch_size_multiplies_by_the_format(dtype, name):
    device = Emulator()
    check_each_batch_size(device, name, dtype)
    assert device.launches.keys() >= set(MULTIPLY_EXPERTS.values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_each_batch_size_on_a_gpu(gpu, name, dtype):
    check_each_batch_size(gpu, name, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "MXFP4"])
def test_a_layer_of_gpt_oss_120b_always_gives_the_same_bits(gpu, name):
    """In 16 bits, the last experts lie over 2^31 bytes into their stack."""
    model = Mixture(
        experts=128,
        routing=Routing(chosen=4),
        hidden=2880,
        inner=2880,
        format=FORMATS.get(name),
        biases=True,
        activation=Activation.CLAMPED,
    )
    ours = check(gpu, model, (1, 300, 4096), torch.bfloat16, graphs=True)
    assert torch.equal(ours(tokens(4096)), ours(tokens(4096)))


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.CLAMPED], ids=lambda a: a.name)
def test_an_activation_is_the_references(device, activation):
    """With this spread, a quarter of the sums are beyond the clamp."""
    spread = 6 if activation == Activation.CLAMPED else 1
    check(device, Mixture(activation=activation, spread=spread), [5])


ROUTERS = {
    "one of one": replace(SMALL, experts=1, routing=Routing(1)),
    "not renormalised": replace(SMALL, experts=60, routing=Routing(4, renormalise=False)),
    "with scales": replace(SMALL, experts=33, routing=Routing(32), scales=True),
    "by sigmoid in groups": replace(
        SMALL,
        experts=160,
        routing=Routing(8, sigmoid=True, groups=8, chosen_groups=3),
        choice_bias=True,
    ),
    "in more groups than lanes": replace(
        SMALL, experts=80, routing=Routing(3, groups=40, chosen_groups=2)
    ),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_chooses_and_weighs_as_the_reference_does(device, name):
    check(device, ROUTERS[name], [6])


@pytest.mark.system
def test_ten_of_512_experts(device):
    check(device, replace(SMALL, experts=512, routing=Routing(10), biases=True), [4])


@pytest.mark.system
def test_more_pairs_than_the_sort_reads_at_once(device):
    check(device, ROUTERS["with scales"], [257])


def given_logits(logits, model):
    """Token t has row t of the logits."""

    def operations(parts):
        embed, _, experts = replace(model, experts=logits.shape[1])(parts)
        table = parts.embed(logits)
        return [embed, table, replace(experts, logits=table.out)]

    return operations


@pytest.mark.parametrize("groups", [1, 4])
def test_of_equal_scores_the_first_is_chosen(device, groups):
    logits = torch.randint(2, (9, 40), generator=torch.Generator().manual_seed(0)).float()
    logits[0] = 0
    model = replace(SMALL, routing=Routing(3, groups=groups, chosen_groups=1))
    check(device, given_logits(logits, model), [9])


def test_logits_that_would_tie_in_16_bits_do_not(device):
    def operations(parts):
        embed = parts.embed(torch.ones(1, 8))
        weight = torch.ones(4, 8)
        weight[3, 0] += 2**-10
        router = Project(embed.out, parts.kernels.pack(parts.rounded(weight)), Buffer(4))
        model = replace(SMALL, experts=4, routing=Routing(1))
        return [embed, router, model.operation(parts, embed.out, router.out)]

    check(device, operations, [1])


def test_every_token_may_choose_the_same_experts(device):
    logits = torch.arange(16.0).repeat(VOCABULARY, 1)
    check(device, given_logits(logits, SMALL), [70])


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, True, groups=4, chosen_groups=2)])
def test_logits_that_are_not_finite_spoil_no_other_token(device, routing):
    """The emulator and compute-sanitizer would report an index out of bounds."""
    logits = torch.randn(8, 40, generator=torch.Generator().manual_seed(0))
    for row, value in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf]):
        logits[row] = value
    logits[4, ::3] = torch.nan
    model = given_logits(logits, replace(SMALL, routing=routing))
    actual = on_cuda(device, model, graphs=False)(range(8))
    assert actual[:2].isnan().all()
    assert row_error(actual[5:], on_reference(device, model)([5, 6, 7])) < TOLERANCE[torch.float16]


def test_one_graph_serves_other_choices_and_never_waits(device):
    ours = check(device, Mixture(), (16, 5, 11), graphs=True)
    with never_waiting(device):
        ours(tokens(9))
    assert len(ours.program.graphs) == 1


def test_only_the_experts_in_use_are_read_and_padding_uses_none():
    """Padding has the id 0, whose experts are not those of token 1."""
    logits = torch.stack([torch.arange(16.0), -torch.arange(16.0)])
    device = Emulator()
    ours = on_cuda(device, given_logits(logits, Mixture(hidden=256, inner=128)))
    ours([1, 1])
    device.bytes_read.clear()
    ours([1, 1])
    two_experts = 2 * 3 * 256 * 128 * torch.float16.itemsize
    assert two_experts < device.bytes_read["multiply_experts_16"] < 1.1 * two_experts


def test_thread_order_and_other_tokens_do_not_change_a_bit():
    runs = [on_cuda(Emulator(order), Mixture(experts=3), graphs=False) for order in ORDERS]
    expected = runs[0](tokens(20))
    assert all(torch.equal(run(tokens(20)), expected) for run in runs[1:])
    assert torch.equal(runs[0]([7]), expected[7:8])


def two_layers(parts, all_reduce=None):
    """With a shared expert. Every expert is chosen, since the router's input is rounded."""
    model = Mixture(experts=4, routing=Routing(4))
    embed = parts.embed(parts.noise(VOCABULARY, model.hidden))
    hidden = embed.out
    norm = parts.norm(model.hidden)
    router = parts.project(hidden, model.experts, norm=norm)
    inner = parts.project(hidden, 24, norm=norm)
    out = Buffer(model.hidden) if all_reduce else hidden
    experts = model.operation(parts, hidden, router.out)
    layer = [
        router,
        inner,
        replace(experts, out=out, norm=norm, accumulate=out is hidden),
        replace(parts.project(inner.out, model.hidden), out=out, accumulate=True),
    ]
    if all_reduce:
        layer += [AllReduce(out, all_reduce), Add(out, hidden)]
    return [embed, *layer, *layer]


def test_experts_add_to_the_hidden_state_that_they_read(device):
    check(device, two_layers, [5], graphs=True)


def test_workers_sum_routed_and_shared_experts_at_once_in_16_bits(device):
    def all_reduce(tensor):
        summed.append(tensor.dtype)
        tensor.mul_(0.5)

    summed = []
    check(device, partial(two_layers, all_reduce=all_reduce), [5])
    assert summed[:2] == [torch.float16] * 2


def test_a_router_its_experts_and_a_shared_expert_read_one_norm():
    device = Emulator()
    on_cuda(device, two_layers, graphs=False)([0])
    assert device.launches["add_and_normalise"] == 1 + 2 * 2  # the first norm, and each addition


def test_experts_take_the_sampled_rows_even_if_there_are_none(device):
    def operations(parts):
        embed = parts.embed(parts.noise(VOCABULARY, SMALL.hidden))
        last = Buffer(SMALL.hidden, sampled_only=True)
        router = parts.project(last, SMALL.experts)
        return [
            embed,
            KeepSampled(embed.out, last),
            router,
            SMALL.operation(parts, last, router.out),
        ]

    reference = on_reference(device, operations)
    for ours in (on_cuda(device, operations, graphs=graphs) for graphs in (True, False)):
        assert ours(tokens(5), sampled=[]).shape == (0, SMALL.hidden)
        error = row_error(ours(tokens(5), sampled=[1, 4]), reference([1, 4], sampled=[0, 1]))
        assert error < TOLERANCE[torch.float16]


@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (3, 2), (4, 1), (4, 4)])
def test_a_grid_has_room_for_any_choices(experts, chosen):
    for count, size in product(range(1, 7), (2, 3)):
        shares = product(range(count + 1), repeat=experts)
        batches = [
            sum(-(-n // size) for n in each) for each in shares if sum(each) == count * chosen
        ]
        assert max(batches) <= Batching(experts, chosen).most(count, size)


@pytest.mark.parametrize("name", [None, "MXFP4"])
def test_a_stack_is_the_only_copy_of_its_experts(name):
    read = []

    def experts():
        for seed in range(4):
            assert all(earlier() is None for earlier in read[:-1])
            weight = random_weight(FORMATS.get(name), 64, 128, torch.bfloat16, seed)
            read.append(weakref.ref(weight))
            yield weight, None

    stack = stacked(experts(), 4, gated=False, where=torch.device("cpu"))
    assert {matrix.data.untyped_storage() for matrix in stack.each} == {
        stack.tensors["data"].untyped_storage()
    }


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"inner": 12}, "multiple of 8.*12 wide"),
        ({"experts": 34, "routing": Routing(33)}, "up to 32 of up to 1024.*chooses 33 of 34"),
    ],
)
def test_experts_without_kernels_are_named(changed, message):
    with pytest.raises(KernelError, match=message):
        on_cuda(Emulator(), replace(SMALL, **changed))
