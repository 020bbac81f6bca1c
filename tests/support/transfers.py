"""A request's KV on its way between two worlds, with the test in the place of both front ends."""

from array import array
from itertools import count

from msgspec.structs import replace

from kvplane.dataplane.engine.kv_copier import KvCopier
from kvplane.dataplane.protocol.kv_transfer import DropKv, ReadKv, WriteKv
from kvplane.dataplane.protocol.submission import Outcome
from support.world import World, output_of

GROUPS = {
    "full": {},
    "windowed": {"windows": (0, 5, 3)},
    "only a window": {"windows": (4,)},
    "hybrid": {"state_blocks": 3},
    "windowed hybrid": {"windows": (0, 4), "state_blocks": 2},
}
_numbers = count()


def node(piece_bytes=1, **options):
    world = World(**{"kv_blocks": 120} | options)
    world.copier = KvCopier(world.live, world.model, piece_bytes)
    return world


class Transfer:
    def __init__(self, request, source, target):
        self.request, self.source, self.target = request, source, target
        self.number, self.first_place = next(_numbers), 0
        self.seal, self.fault = None, ""

    def read(self):
        copied = self.source.copier.obey(ReadKv(self.number, self.request.id, self.first_place))
        self.fault = copied.fault
        return copied.piece

    def write(self, piece):
        self.fault = self.target.copier.obey(WriteKv(self.number, self.request.id, piece)).fault
        self.first_place, self.seal = piece.places[-1] + 1, piece.seal

    def advance(self):
        if piece := self.read():
            self.write(piece)

    def complete(self):
        """The source takes a step after each piece."""
        while not (self.seal or self.fault):
            self.advance()
            self.source.step()
        return self

    def switch(self, **changes):
        output = array("i", output_of(self.request)).tobytes()
        self.source.live.abort(self.request.id, Outcome.MOVED)
        moved = self.target.live.submit(replace(self.request.submission, output=output, **changes))
        self.target.requests.append(moved)
        return moved

    def drop(self):
        self.target.copier.drop(DropKv(self.number, self.request.id))
