"""A router and nodes with real engines around the hash model, joined by wires that a test holds.

Nothing happens by itself: a test delivers each message, and runs each step.
"""

import asyncio
import time
from array import array
from collections import defaultdict, deque
from contextlib import aclosing
from types import SimpleNamespace

from kvplane.contract.fleet import Role
from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.dataplane.engine.loop import Loop, Pace
from kvplane.dataplane.engine.server import EngineServer
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.moves.engine_kv import EngineKv
from kvplane.dataplane.frontend.routers.sessions import Sessions
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.protocol.kv_transfer import TransferError
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Ready, Report, Submit
from kvplane.dataplane.protocol.router_link import EndMove, Identity, Update, Welcome
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.router import Patience, Router
from support.placing import Unrecorded, in_process
from support.recording import writer
from support.world import VOCABULARY, World, undisturbed

IDENTITY = Identity(config="c", vocabulary="v", revision="")


async def settle():
    """Let every task run until it waits for a wire or a step."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)
    while loop._ready:
        await asyncio.sleep(0)


class Wire(deque):
    """Stands in for an outbox."""

    def send(self, message):
        self.append(message)

    def close(self):
        pass


class Machine:
    """A node. As a link, it joins its own front end to its engine."""

    listens, trouble = True, None

    def __init__(self, fleet, name, role=Role.BOTH, async_scheduling=False, layout="", **world):
        self.name, self.role, self._fleet = name, role, fleet
        self.world = World(**{"kv_blocks": 200, "max_num_batched_tokens": 64} | world)
        self.arrivals = {}  # the engine's latest request of each id
        self._commands, self._notices = [], asyncio.Queue()
        spool = self.spool = writer(fleet.folder / name, node=name).spool_writer
        link = SimpleNamespace(
            closed=False, wake=None, receive=self._take_commands, send=self._notices.put_nowait
        )
        server = EngineServer(
            self.world.engine, self.world.model, None, link, spool, audit_required=False
        )
        server._entries.register()
        server._copier._piece_blocks = fleet.piece_blocks
        self._loop = Loop(self.world.engine, server, Pace(async_scheduling))
        limits = self.world.live.limits
        self.ready = Ready(
            max_model_len=self.world.live.max_model_len,
            vocab_size=VOCABULARY,
            eos_token_ids=frozenset(),
            block_size=self.world.ledger.footprint.block_size,
            kv_blocks=limits.kv_blocks,
            max_num_seqs=limits.max_num_seqs,
            classes=DEFAULT_CLASSES,
            node_name=name,
            kv_layout=layout,
            most_span_tokens=limits.encoder_budget,
        )
        self.client = EngineClient(
            link=self,
            tokenizer=fleet.tokenizer,
            model_name="m",
            settings=ApiSettings(),
            stall_timeout_s=1000,
            tracing=None,
        )
        self.kv = EngineKv(self.client)
        self.sessions = Sessions(self.client, self.kv, fleet)
        self.client.observers += self.sessions, self.kv

    async def start(self):
        self._notices.put_nowait(self.ready)
        await self.client.load()
        self.relay = asyncio.create_task(self.client.relay())

    def send(self, command):
        self._commands.append(command)

    async def receive(self):
        return await self._notices.get()

    def hang_up(self):
        self.listens = False

    def _take_commands(self, timeout_s):
        commands, self._commands = self._commands, []
        return commands

    def step(self):
        self.world.now = max(self.world.now + 1, time.monotonic_ns())
        self._loop.step()
        self.arrivals |= self.world.live.unended
        self.world.check_blocks()

    @property
    def has_commands(self):
        return bool(self._commands)

    def drain(self):
        self.client._close()

    @property
    def is_empty(self):
        live, ledger = self.world.live, self.world.ledger
        held = ledger.kv_blocks - ledger.free_blocks + ledger.parcels.idle_blocks
        return not (held or live.unended or ledger.parcels.expected or self.client.in_flight)


class Link:
    def __init__(self, router, machine):
        self.router, self.machine = router, machine
        self.down, self.up = Wire(), Wire()
        welcome = Welcome(
            run=machine.name, model="m", identity=IDENTITY, ready=machine.ready, role=machine.role
        )
        self.session = machine.sessions.open("link", welcome)
        self.session.outbox = self.up
        self.session.fetches._tell = self.up.send
        self.node = Node(
            address="127.0.0.1:1", host=machine.name, welcome=welcome, outbox=self.down
        )
        router.join(self.node)

    def to_node(self):
        message = self.down.popleft()
        self.machine.sessions.obey(self.session, message)
        return message

    def to_router(self):
        message = self.up.popleft()
        self.router.hear(self.node, message)
        return message

    @property
    def deliveries(self):
        return [self.to_node] * bool(self.down) + [self.to_router] * bool(self.up)


class WiredFleet:
    """It is the router's front end, and the transport between the nodes."""

    def __init__(self, tokenizer, folder, piece_blocks=8, recorder=None):
        self.router = Router(
            IDENTITY,
            Patience(max_resumes=9, node_wait_s=1000, queue=QueueBounds()),
            in_process,
            recorder or Unrecorded(),
        )
        self.tokenizer, self.folder, self.piece_blocks = tokenizer, folder, piece_blocks
        self.machines, self.links = {}, {}
        self.submissions, self.tokens, self.ends = {}, defaultdict(list), {}
        self.in_transit = deque()  # a future for each piece, which delivers it
        self.messages_of_moves, self.move_is_over = 0, False
        self._router_lives, self._transfer_breaks = True, False
        self._tasks = []

    async def __aenter__(self):
        self._tasks += map(asyncio.create_task, (self.router.run(), self._listen()))
        return self

    async def __aexit__(self, *_):
        self.close_sessions()
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            assert not isinstance(result, Exception), result

    async def add(self, name, **options):
        machine = self.machines[name] = Machine(self, name, **options)
        await machine.start()
        self._tasks.append(machine.relay)
        self.links[name] = Link(self.router, machine)
        await settle()
        return machine

    def close_sessions(self):
        for link in self.links.values():
            link.machine.sessions.close(link.session)

    def cut(self, name):
        """The router notices at once, and the node only when it is linked again."""
        self.router.lose(self.links.pop(name).node, "cut")

    def link_the_cut_again(self):
        for name in self.machines.keys() - self.links.keys():
            if self._router_lives:
                self.links[name] = Link(self.router, self.machines[name])

    def kill_the_router(self):
        self._router_lives = False
        self.close_sessions()
        self.links.clear()

    def break_the_transfer(self):
        self._transfer_breaks = True

    def submit(self, prompt, max_tokens, **fields):
        name = f"r{len(self.submissions)}"
        packed = array("i", prompt).tobytes()
        self.submissions[name] = Submission(name, packed, max_tokens, time.monotonic_ns(), **fields)
        self.router.send(Submit([self.submissions[name]]))
        return name

    def owner(self, request_id):
        owners = [name for name, link in self.links.items() if request_id in link.node.flights]
        assert len(owners) <= 1
        return owners[0] if owners else None

    async def pieces(self, fetch):
        async with aclosing(self.machines[fetch.host].kv.read(fetch.id)) as pieces:
            async for piece in pieces:
                self.in_transit.append(asyncio.Future())
                await self.in_transit[-1]
                if self._transfer_breaks:
                    raise TransferError("the call broke")
                yield piece

    def _pass_a_piece(self):
        if not (arrival := self.in_transit.popleft()).done():
            arrival.set_result(None)
        return arrival

    @property
    def _deliveries(self):
        of_links = [each for link in self.links.values() for each in link.deliveries]
        return of_links + [self._pass_a_piece] * bool(self.in_transit)

    async def deliver_all(self):
        await settle()
        while deliveries := self._deliveries:
            for deliver in deliveries:
                deliver()
            await settle()

    async def do_one_thing(self, rng):
        """Deliver a message, or step a node: rather one that has been told something."""
        await settle()
        machines = self.machines.values()
        steps = [each.step for each in machines if each.has_commands] * 4
        message = rng.choice(self._deliveries * 6 + steps + [each.step for each in machines])()
        await settle()
        is_news = not isinstance(message, Update) or message.report.accepted or message.report.ends
        self.messages_of_moves += bool(message and is_news)
        self.move_is_over |= isinstance(message, EndMove) or bool(self.ends)
        for request_id in self.submissions:
            self.owner(request_id)

    async def step(self):
        """Every node takes one, and then the wires are instant."""
        for machine in self.machines.values():
            machine.step()
        self.router._retry_parked()  # as its timer would, which steps may outrun
        await self.deliver_all()

    async def step_until(self, condition, most=2000):
        for _ in range(most):
            if condition():
                return
            await self.step()
        raise AssertionError("the condition never came true")

    def expected(self, request_id):
        submission = self.submissions[request_id]
        return undisturbed(array("i", submission.prompt), submission.max_tokens, submission.images)

    async def _listen(self):
        while notice := await self.router.receive():
            if isinstance(notice, Report):
                for request_id, token in zip(notice.yielded, notice.tokens, strict=True):
                    assert request_id not in self.ends
                    self.tokens[request_id].append(token)
                for end in notice.ends:
                    assert self.ends.setdefault(end.id, end) is end, "a request ended twice"
