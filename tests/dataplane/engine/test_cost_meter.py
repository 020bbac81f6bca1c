import random
from dataclasses import replace

import pytest

from kvplane.contract.cost import MILLION, StepCost, Work, pairs, read_ppm
from kvplane.dataplane.engine.cost_meter import CostMeter, Drafting, fit_step_cost
from kvplane.dataplane.models.config import read_config

TRUE = StepCost(10**9, 53 * 10**8, 27 * 10**6, 0, 47_000, 1050)


def steps(rng, count):
    for _ in range(count):
        decodes, chunk = rng.randint(1, 200), rng.choice([0, 0, rng.randint(2, 2000)])
        context = decodes * rng.randint(100, 3000)
        yield Work(decodes + chunk, decodes, context, pairs(rng.randint(0, 30_000), chunk))


def test_the_meter_learns_a_cost_through_noise_and_stalls():
    rng, meter = random.Random(0), CostMeter()
    for work in steps(rng, 1000):
        noise = 20 if rng.random() < 0.02 else rng.uniform(0.95, 1.05)
        meter.note_step(work, int(TRUE.step_ns(work) * noise))
    for work in steps(rng, 100):
        assert meter.cost.step_ns(work) == pytest.approx(TRUE.step_ns(work), rel=0.05)


def test_the_meter_follows_a_machine_that_slows_down():
    rng, meter = random.Random(0), CostMeter()
    for slowdown in (1, 2):
        for work in steps(rng, 1500):
            meter.note_step(work, TRUE.step_ns(work) * slowdown)
    for work in steps(rng, 100):
        assert meter.cost.step_ns(work) == pytest.approx(2 * TRUE.step_ns(work), rel=0.1)


def test_tokens_under_the_knee_cost_less_but_not_nothing():
    cost = StepCost(floor_ps=14 * 10**9, floor_token_ps=10**9, token_ps=3 * 10**9)
    assert [cost.step_ns(Work(n, 1, 0, 0)) // 10**6 for n in (1, 4, 7, 8)] == [15, 18, 21, 24]
    works = [Work(tokens, 1, 0, 0) for tokens in (1, 2, 3, 4, 6, 8, 16, 64, 512)]
    fitted = fit_step_cost([(work, cost.step_ns(work)) for work in works])
    for work in works:
        assert fitted.step_ns(work) == pytest.approx(cost.step_ns(work), rel=0.02)


def test_a_flat_floor_is_fitted_as_one():
    samples = [(work, TRUE.step_ns(work)) for work in steps(random.Random(0), 200)]
    assert fit_step_cost(samples).floor_token_ps == 0


@pytest.mark.parametrize("permille", [1, 20, 250, 1000])
def test_a_step_reads_the_experts_that_any_of_its_tokens_chooses(permille):
    for tokens in (1, 2, 7, 55, 56, 57, 700, 14_000, 10**9):
        share = 1 - (1 - permille / 1000) ** tokens
        assert read_ppm(permille, tokens) == pytest.approx(share * MILLION, abs=1.001)


@pytest.mark.parametrize("largest", [4, 512])
def test_the_meter_learns_what_experts_take_even_from_small_steps(largest):
    cost = StepCost(base_ps=3 * 10**9, floor_ps=40 * 10**9, token_ps=10**9, expert_permille=250)
    assert [cost.step_ns(Work(n, 1, 0, 0)) // 10**5 for n in (1, 2, 50)] == [130, 205, 530]
    meter = CostMeter(expert_permille=250)
    for tokens in [n for n in (1, 2, 3, 4, 8, 16, 64, 512) if n <= largest] * 4:
        meter.note_step(Work(tokens, 1, 0, 0), cost.step_ns(Work(tokens, 1, 0, 0)))
    for work in (Work(tokens, 1, 0, 0) for tokens in range(1, largest + 1)):
        assert meter.cost.step_ns(work) == pytest.approx(cost.step_ns(work), rel=0.02)


def test_scaling_a_cost_leaves_the_share_of_experts():
    scaled = StepCost(floor_ps=10, expert_permille=250).scaled(3)
    assert scaled == StepCost(floor_ps=30, expert_permille=250)


def test_a_recurrent_state_is_fitted_as_a_cost_of_each_row():
    """Every row pays for its state, also the chunk of a prompt that yields no token yet."""
    state_ns = 200_000
    samples = [
        (work, TRUE.step_ns(work) + state_ns * (work.samples + bool(work.pairs)))
        for work in steps(random.Random(0), 200)
    ]
    fitted = fit_step_cost(samples)
    assert fitted.sample_ps == pytest.approx(state_ns * 1000, rel=0.05)
    assert max(abs(fitted.step_ns(work) / took_ns - 1) for work, took_ns in samples) < 0.03


def test_one_slow_swap_does_not_rule_swapping_out():
    meter = CostMeter()
    meter.note_swap(10, 10**9)
    assert meter.cost.swap_ps == 0
    for _ in range(2):
        meter.note_swap(10, 50_000)
    assert meter.cost.swap_ps == 5_000_000


def test_swapping_that_measured_dear_is_tried_again_in_time():
    meter = CostMeter()
    for _ in range(9):
        meter.note_swap(10, 10**9)
    for work in steps(random.Random(0), 100):
        meter.note_step(work, TRUE.step_ns(work))
    assert 2 * meter.cost.swap_ps <= meter.cost.token_ps


@pytest.mark.parametrize(("family", "permille"), [("qwen3.5", 0), ("qwen3 moe", 334)])
def test_the_share_of_experts_comes_from_the_config(family_model, family, permille):
    """The mixture has 2 of 6 experts, and a dense layer too."""
    assert read_config(family_model(family)).expert_permille == permille


def test_the_meter_learns_the_drafter_and_the_encoder_apart_from_the_model():
    true = replace(
        TRUE, drafting_ps=10**9, draft_pass_ps=6 * 10**8, draft_token_ps=10**7, encode_ps=9 * 10**7
    )
    rng, meter = random.Random(0), CostMeter(drafts=True)
    for work in steps(rng, 300):
        work = work._replace(encoded=rng.choice([0, 0, 64, 256]))
        passes = rng.randint(1, 8)
        asking = work._replace(draft_passes=passes, draft_tokens=passes + rng.choice([0, 30, 900]))
        meter.note_step(asking, true.step_ns(work), Drafting(0, true.drafter_ps(asking) // 1000))
    for name in "drafting_ps", "draft_pass_ps", "draft_token_ps", "encode_ps", "token_ps":
        assert getattr(meter.cost, name) == pytest.approx(getattr(true, name), rel=0.03), name


def decode(drafted):
    return Work(1 + drafted, 1 + drafted, 100, pairs(100, drafted), drafted, drafted)


def test_drafts_look_cheap_until_they_are_tried_and_then_as_dear_as_they_are():
    true = StepCost(token_ps=10**9, sample_ps=9 * 10**9)
    meter = CostMeter(drafts=True)
    for work in [Work(99, 1, 0, pairs(0, 99)), *[decode(0)] * 70]:
        meter.note_step(work, true.step_ns(work))
    assert meter.cost.step_ns(decode(1)) < 1.2 * true.step_ns(decode(0))
    for _ in range(3):
        meter.note_step(decode(1), true.step_ns(decode(1)), Drafting(1, 1))
    assert meter.cost.step_ns(decode(1)) == pytest.approx(true.step_ns(decode(1)), rel=0.02)


def test_shorter_drafts_look_cheaper_while_only_the_longest_are_tried():
    meter = CostMeter(drafts=True)
    for _ in range(70):
        meter.note_step(decode(7), 8 * 10**6, Drafting(7, 7 * 10**6))
    assert meter.cost.step_ns(decode(3)) == pytest.approx(7 * 10**6, rel=0.1)


def test_one_quick_ask_undoes_a_slow_spell_of_the_drafter():
    meter = CostMeter(drafts=True)
    for took_ms in [40] * 20 + [1]:
        meter.note_step(decode(1), 10**7, Drafting(1, took_ms * 10**6))
    assert meter.cost.drafter_ps(decode(1)) < 1.5 * 10**9
