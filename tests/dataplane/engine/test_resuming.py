"""A request that another node has begun goes on with the tokens that it would have had."""

from array import array

import pytest

from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.world import World, output_of

PROMPT = [5, 9, 11, 40, 7]
TOKENS = 12
SAMPLING = SamplingParams(seed=3, repetition_penalty=1.5, presence_penalty=2, frequency_penalty=1)


class Recorder:
    """A grammar that allows all, and is complete at some length."""

    fault = ""

    def __init__(self, length):
        self.taken, self._length = [], length

    @property
    def complete(self):
        return len(self.taken) == self._length

    def allowed(self):
        return b""

    def take(self, token):
        self.taken.append(token)


def resume(world, output, **fields):
    return world.submit(PROMPT, TOKENS, output=array("i", output).tobytes(), attempt=1, **fields)


@pytest.mark.parametrize("policy", ["priority", "slo"])
def test_from_any_token_with_a_seed_and_penalties(tiny_model, policy):
    runner = ModelRunner(tiny_model, device="cpu", kernels="reference", block_size=2)
    runner.allocate(16)
    world = World(model=runner, kv_blocks=16, scheduling_policy=policy)
    whole = world.submit(PROMPT, TOKENS, sampling=SAMPLING)
    world.drain()
    for given in range(1, TOKENS + 1):
        world.turns.clear()
        resumed = resume(world, output_of(whole)[:given], sampling=SAMPLING)
        world.drain()
        assert (output_of(resumed), resumed.outcome) == (output_of(whole), Outcome.LENGTH)
        assert [token for turn in world.turns for token in turn.tokens] == output_of(whole)[given:]
        assert len(world.turns) <= TOKENS - given + 1, "its output is found in the cache too"


def test_its_grammar_follows_the_earlier_output():
    world = World(kv_blocks=16)
    grammar = Recorder(length=5)
    resumed = resume(world, [3, 4, 5], sampling=SamplingParams(grammar="any"), grammar=grammar)
    world.drain()
    assert (grammar.taken[:3], resumed.output_tokens, resumed.outcome) == (
        [3, 4, 5],
        5,
        Outcome.STOP,
    )


def test_no_bound_of_the_queue_ends_it():
    world = World(kv_blocks=16, bounds=QueueBounds(max_num_queued_reqs=1, queue_timeout_ns=1))
    world.submit([1], 1)
    world.check_bounds = lambda: None
    resumed = resume(world, [3], priority=2)
    world.now += 10
    world.drain()
    assert resumed.outcome is Outcome.LENGTH
