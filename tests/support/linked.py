"""Routers and nodes' front ends in one event loop, linked by real gRPC, with scripted engines."""

import asyncio
import functools
import time
import zlib
from array import array
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count

from msgspec.structs import replace

from kvplane.common import listening
from kvplane.common.access import Access
from kvplane.common.descriptors import Room
from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc.server import create_server
from kvplane.dataplane.frontend.routers.service import Hosting
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Abort, Ended, Ready, Report, Submit
from kvplane.dataplane.protocol.router_link import Identity
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.router.discovery import Endpoint
from kvplane.dataplane.router.links import Links
from kvplane.dataplane.router.router import Patience, Router
from support.placing import Unrecorded, in_process

VOCAB_SIZE = 100
IDENTITY = Identity(config="c", vocabulary="v", revision="local-1")
OPEN = Authenticator(keyring=None, needs_certificate=False, grpc_gateways=())
READY = Ready(
    max_model_len=1000,
    vocab_size=VOCAB_SIZE,
    eos_token_ids=frozenset(),
    block_size=16,
    kv_blocks=1000,
    max_num_seqs=64,
    classes=DEFAULT_CLASSES,
    revision=IDENTITY.revision,
)
_ANYONE = Access()
_numbers = count()


def in_a_fleet(test):
    """Makes a plain test of a coroutine, which is given the fixture `fleet`, opened."""

    @functools.wraps(test)
    def run(fleet, **others):
        async def opened():
            async with fleet:
                await test(fleet, **others)

        asyncio.run(opened())

    return run


async def until(probe, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)
    return result


def request(max_tokens=6, **fields):
    number = next(_numbers)
    prompt = array("i", [1, 2, number % VOCAB_SIZE]).tobytes()
    return replace(Submission(f"r{number}", prompt, max_tokens, time.monotonic_ns()), **fields)


def next_token(submission, output):
    known = submission.prompt + array("i", output).tobytes()
    return zlib.crc32(known, submission.sampling.seed % 2**32) % VOCAB_SIZE


def undisturbed(submission):
    output = []
    while len(output) < submission.max_tokens:
        output.append(next_token(submission, output))
    return output


class ScriptedEngine:
    """Stands in for a node's link to its engine. It takes a step only when a test says so."""

    trouble = None

    def __init__(self, ready):
        self.listens = True
        self.sheds = False
        self.frozen = False
        self.seen = []  # every submission
        self.live = {}  # by id: the submission and all its output
        self._notices = asyncio.Queue()
        self._notices.put_nowait(ready)

    def send(self, command):
        if isinstance(command, Submit):
            choices = command.choices()
            self.seen += choices
            if self.sheds:
                full = Ended("", Outcome.SHED, "Full.", rejection=Rejection.QUEUED_REQUESTS)
                self._report(ends=[replace(full, id=each.id) for each in choices])
                return
            self.live |= {each.id: (each, array("i", each.output).tolist()) for each in choices}
            self._report(accepted=[each.id for each in choices])
        elif isinstance(command, Abort) and self.live.pop(command.id, None):
            self._report(ends=[Ended(command.id, command.outcome, command.detail)])

    def step(self):
        yielded, tokens, ends = list(self.live), [], []
        for submission, output in list(self.live.values()):
            output.append(next_token(submission, output))
            tokens.append(output[-1])
            if len(output) == submission.max_tokens:
                del self.live[submission.id]
                ends.append(Ended(submission.id, Outcome.LENGTH, ended_ns=time.monotonic_ns()))
        self._report(yielded=yielded, tokens=tokens, ends=ends)

    def hang_up(self):
        self.listens = False
        self.live.clear()
        self._notices.put_nowait(None)

    async def receive(self):
        return await self._notices.get()

    def _report(self, **news):
        self._notices.put_nowait(replace(Report.empty(), running=len(self.live), **news))


class LinkedNode:
    async def start(self, tokenizer, authenticator, identity, ready, tls):
        self.engine = ScriptedEngine(ready)
        self.client = EngineClient(
            link=self.engine,
            tokenizer=tokenizer,
            model_name="m",
            settings=ApiSettings(),
            stall_timeout_s=1000,
            tracing=None,
        )
        hosting = Hosting(
            identity=identity, engine_is_frozen=lambda: self.engine.frozen, to_peers=_ANYONE
        )
        self._server = create_server(self.client, authenticator, Room("gRPC", 9999, print), hosting)
        self.address = listening.listen(self._server, "127.0.0.1", 0, "--grpc-port", tls)
        await self._server.start()
        await self.client.load()
        self._relay = asyncio.create_task(self.client.relay())
        return self

    async def kill(self):
        await self._server.stop(None)
        self._relay.cancel()

    def metric(self, name):
        labels = {"model_name": "m", "engine": "0"}
        return self.client.metrics.registry.get_sample_value(name, labels)


class LinkedRouter:
    """With the test in the place of its front end."""

    def __init__(self, addresses, access, node_timeout_s, patience):
        self.addresses = list(addresses)
        self.router = Router(IDENTITY, patience, in_process, Unrecorded())
        self.tokens = defaultdict(list)
        self.accepted = set()
        self.ends = {}
        self.ready = self.report = None
        links = Links(access, node_timeout_s, self.router)
        jobs = self.router.run(), links.keep(self._listings()), self._listen()
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def with_nodes(self, number):
        await until(lambda: len(self.router.members.open) == number)
        return self

    def submit(self, submission=None, n=1):
        submit = Submit([submission or request()], n)
        self.router.send(submit)
        return submit.choices() if n > 1 else submit.prompts[0]

    async def end_of(self, submission):
        return await until(lambda: self.ends.get(submission.id))

    async def kill(self):
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            assert not isinstance(result, Exception), result

    async def _listings(self):
        while True:
            yield {Endpoint(address, "localhost") for address in self.addresses}
            await asyncio.sleep(0.01)

    async def _listen(self):
        while notice := await self.router.receive():
            if isinstance(notice, Ready):
                self.ready = notice
                continue
            self.report = notice
            self.accepted.update(notice.accepted)
            for request_id, token in zip(notice.yielded, notice.tokens, strict=True):
                assert request_id not in self.ends
                self.tokens[request_id].append(token)
            for end in notice.ends:
                assert self.ends.setdefault(end.id, end) is end, "a request ended twice"


class LinkedFleet(AsyncExitStack):
    def __init__(self, tokenizer):
        super().__init__()
        self.nodes = []
        self._tokenizer = tokenizer

    async def node(self, authenticator=OPEN, identity=IDENTITY, tls=None, **ready):
        ready = replace(READY, node_name=f"n{len(self.nodes)}", **ready)
        node = await LinkedNode().start(self._tokenizer, authenticator, identity, ready, tls)
        self.push_async_callback(node.kill)
        self.nodes.append(node)
        return node

    def router(self, addresses=None, access=_ANYONE, node_timeout_s=1000, **patience):
        defaults = {"max_resumes": 4, "node_wait_s": 1000, "queue": QueueBounds()}
        addresses = [node.address for node in self.nodes] if addresses is None else addresses
        router = LinkedRouter(addresses, access, node_timeout_s, Patience(**defaults | patience))
        self.push_async_callback(router.kill)
        return router

    async def of(self, nodes, **options):
        """A router that has so many new nodes."""
        for _ in range(nodes):
            await self.node()
        return await self.router(**options).with_nodes(nodes)

    async def holder(self, submission, but=()):
        """The node whose engine has it, once there is one."""
        nodes = [node for node in self.nodes if node not in but]
        return await until(lambda: next((n for n in nodes if submission.id in n.engine.live), None))

    async def finish(self, router, submissions):
        """Step until they end, and require each to have the tokens of an undisturbed run."""

        def ended():
            for node in self.nodes:
                if node.engine.live:
                    node.engine.step()
            return all(each.id in router.ends for each in submissions)

        await until(ended)
        for each in submissions:
            assert router.ends[each.id].outcome is Outcome.LENGTH, router.ends[each.id]
            assert router.tokens[each.id] == undisturbed(each)
