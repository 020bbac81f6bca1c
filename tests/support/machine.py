"""A Hypothesis state machine that drives a `World`, which does the checking."""

from array import array
from collections import Counter
from functools import partial
from typing import ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from kvplane.contract.settings import TenantWeight
from kvplane.dataplane.protocol.limits import QueueBounds, span_bounds
from support.world import CLASSES, MS, VOCABULARY, Guesser, World, picture, undisturbed


def one_of(*values):
    return st.sampled_from(values)


SETTINGS = st.fixed_dictionaries(
    {
        "block_size": one_of(2, 1, 4),
        "kv_blocks": st.integers(2, 12),
        "swap_blocks": one_of(0, 3, 20),
        "max_num_seqs": one_of(3, 1, 2, 6),
        "max_num_batched_tokens": one_of(8, 1, 2, 3, 64),
        "waiting_window": one_of(None, 1, 2),
        "prefix_caching": one_of(True, False),
        "long_prefill_token_threshold": one_of(0, 0, 1, 3),
        "prefill_schedule_interval": one_of(1, 1, 2, 3),
        "scheduler_reserve_full_isl": one_of(True, False),
        "aging_ns": one_of(0, 0, 7 * MS),
        "fair_shares": st.booleans(),
        "bounds": one_of(None, None, QueueBounds(3, 20, 2, 15 * MS), QueueBounds(shed_early=True)),
    }
)
TOKENS = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=12)
BRIDGES = one_of(None, None, 0, 1, 3, 8)  # with None, the engine does not ask ahead
DRAFTING = st.fixed_dictionaries(
    {
        "faults": one_of("+1-0+2", "+", "1", "--+"),
        "most_tokens": one_of(3, 1, 7),
        "keeps_kv": st.booleans(),
        "eager": one_of(True, False),
        "more_blocks": one_of(6, 0, 20),
    }
)


ENCODERS = st.fixed_dictionaries(
    {
        "encoder_budget": one_of(3, 2, 8),
        "encoder_cache": one_of(4, 3, 20),
        "whole_spans": st.booleans(),
    }
)
# For each picture of a prompt: the tokens of text before it, its own, and which it is.
PICTURES = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3), one_of(0, 1)), max_size=4)

LAYER_GROUPS = [(0,), (0, 3), (0, 0, 2, 5), (4,)]
HYBRIDS = [((0,), 3), ((0,), 1), ((0, 3), 2), ((4,), 2)]  # with the blocks of a recurrent state


def _spans(pictures, prompt_tokens, limits):
    spans, end = [], 0
    for gap, length, which in pictures:
        spans.append(picture(end + gap, min(length, *span_bounds(limits).values()), which))
        end = spans[-1].end
    return tuple(span for span in spans if span.end <= prompt_tokens)


def machine_for(policy, windows=(0,), state_blocks=0, *, drafts=False, images=False):
    class Machine(RuleBasedStateMachine):
        totals: ClassVar = Counter()
        world = None

        @initialize(
            settings=SETTINGS,
            bridge=BRIDGES,
            states=one_of(2, 1, 4, 12),
            drafting=DRAFTING if drafts else st.none(),
            encoder=ENCODERS if images else st.just({}),
        )
        def start(self, settings, bridge, states, drafting, encoder):
            self.bridge, self.commands = bridge, []
            shares = {"classes": CLASSES, "tenant_weights": (TenantWeight("a", 3),)}
            settings["kv_blocks"] += 2 * (len(windows) - 1) + states * state_blocks
            if drafting:
                settings["kv_blocks"] += drafting.pop("more_blocks")
                settings["eager"] = drafting.pop("eager")
                settings["drafter"] = Guesser(**drafting)
            self.world = World(
                scheduling_policy=policy,
                windows=windows,
                state_blocks=state_blocks,
                longest=48,
                **shares,
                **settings,
                **encoder,
            )

        @rule(
            tail=TOKENS,
            stem=st.integers(0, 40),
            max_tokens=st.integers(1, 16),
            priority=one_of(2, 1, 0),
            tenant=one_of("a", "a", "b"),
            copies=one_of(1, 1, 2),
            stop_token_ids=one_of(frozenset(), frozenset(), frozenset({0})),
            steps=st.integers(0, 3),
            pictures=PICTURES if images else st.just([]),
            resumed=one_of(0, 0, 0, 1, 4),
        )
        def arrive(self, tail, stem, max_tokens, copies, steps, pictures, resumed, **fields):
            """Prompts continue what an earlier request has read or written, and always fit."""
            world, longest = self.world, self.world.live.max_model_len
            earlier = (
                world.requests[stem % len(world.requests)].account.tokens if world.requests else []
            )
            prompt = [*earlier[:stem], *tail][: longest - 1]
            max_tokens = min(max_tokens, longest - len(prompt))
            fields["images"] = _spans(pictures, len(prompt), world.live.limits)
            if world.bounds == QueueBounds():  # no bound holds for a resumed request
                output = undisturbed(prompt, min(resumed, max_tokens - 1), fields["images"])
                fields["output"] = array("i", output).tobytes()
            for _ in range(copies):
                self.send(partial(world.submit, prompt, max_tokens, **fields))
            self.run(steps)

        @rule(excess=st.integers(1, 3))
        def arrive_too_long(self, excess):
            assert (
                self.world.submit([0] * self.world.live.max_model_len, excess).outcome == "refused"
            )

        @precondition(lambda self: self.world.live.unended)
        @rule(which=st.integers(0, 20))
        def abort(self, which):
            ids = list(self.world.live.unended)
            self.send(partial(self.world.live.abort, ids[which % len(ids)]))
            self.world.check_blocks()

        @precondition(lambda self: self.world.live.unended or self.commands)
        @rule(steps=st.integers(1, 8), stall_ms=one_of(0, 0, 2, 50), overlap=st.booleans())
        def run(self, steps, stall_ms=0, overlap=True):
            self.world.now += stall_ms * MS
            for _ in range(steps):
                if self.world.takes_commands:
                    self.take_commands()
                meanwhile = None if self.bridge is None else self.take_commands
                self.world.step(meanwhile, self.bridge, overlap)

        def send(self, command):
            """As in the engine's loop, it waits until no plan is on its way."""
            self.commands.append(command)
            if self.world.takes_commands:
                self.take_commands()

        def take_commands(self):
            while self.commands:
                self.commands.pop(0)()

        def teardown(self):
            if (world := self.world) is None:
                return
            self.take_commands()
            # With a budget of one token, a long queue needs over 2,000 steps without any waste.
            tokens = sum(each.prompt_tokens + each.submission.max_tokens for each in world.live)
            world.drain(most_steps=max(2000, 2 * tokens))
            world.check_outputs()
            self.totals.update(world.totals())

    return Machine
