"""The wait for a grammar, with the real compiler and its trials."""

import errno
import subprocess
import threading
import time
from array import array
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from llguidance import LLMatcher

from kvplane.dataplane.engine.requests.grammar_wait import GrammarWait
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Submit
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.sampling.grammar import Grammars, Tokens
from support.processes import eventually
from support.world import World

ENDLESS = LLMatcher.grammar_from_regex("a?" * 60000)


@pytest.fixture
def grammars(tiny_model):
    return Grammars(Tokens((tiny_model / "tokenizer.json").read_text(), 400, [0]))


def submit(wait, name, grammar, n=1):
    sampling = SamplingParams(grammar=grammar)
    first = Submission(name, array("i", [1]).tobytes(), 1, time.monotonic_ns(), sampling)
    wait.submit(Submit([first], n).choices())
    eventually(lambda: wait.settle() or not wait.by_priority)


def test_a_trial_that_cannot_start_fails_its_request_alone(grammars, monkeypatch):
    def no_process(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    world = World()
    wait = GrammarWait(world.live, grammars, wake=lambda: None)
    digits = LLMatcher.grammar_from_regex("[0-9]+")
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", no_process)
        submit(wait, "unlucky", digits)
    submit(wait, "retry", digits, n=2)
    [ended] = world.engine.journal.turn.ends
    assert (ended.id, ended.outcome) == ("unlucky", "interrupted")
    first, second = (request.sampler_state.grammar for request in world.live)
    assert first is not second
    assert all(request.submission.prepared_ns["grammar"] for request in world.live)


def test_the_queue_timeout_ends_a_wait_for_a_grammar_which_a_retry_then_finds(grammars):
    world = World(bounds=QueueBounds(queue_timeout_ns=1))
    digits = LLMatcher.grammar_from_regex("[0-9]+")
    submit(GrammarWait(world.live, grammars, wake=lambda: None), "slow", digits, n=2)
    ends = [(request.outcome, request.rejection) for request in world.engine.journal.turn.ends]
    assert ends == [("shed", "queue_timeout")] * 2
    assert eventually(lambda: grammars.known(digits))


def test_a_trial_that_nobody_waits_for_is_ended_and_blames_no_grammar(grammars):
    others = set(psutil.Process().children(recursive=True))

    def trials():
        mine = set(psutil.Process().children()) - others
        return [trial for forker in mine for trial in forker.children()]

    abandoned = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(grammars.matcher, ENDLESS, abandoned)
        [trial] = eventually(trials)
        abandoned.set()
        with pytest.raises(CancelledError):
            compiling.result()
    cpu_s = 0
    with suppress(psutil.NoSuchProcess):
        while True:
            cpu_s = trial.cpu_times().user
    assert cpu_s < 2.5, "it ran to its limit"
    assert grammars.known(ENDLESS) is None
