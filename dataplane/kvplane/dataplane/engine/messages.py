"""What the front end and the engine process tell each other: msgpack after a 4-byte length."""

import struct

import msgspec

from kvplane.dataplane.engine.request import Outcome, Submission

LENGTH = struct.Struct("<I")


class Abort(msgspec.Struct, tag=True):
    id: str


class Ready(msgspec.Struct, tag=True):
    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    block_size: int
    kv_blocks: int


class Failed(msgspec.Struct, tag=True):
    """The engine could not start, through a mistake of the user's."""

    message: str


class Ended(msgspec.Struct):
    id: str
    outcome: Outcome
    detail: str = ""
    cached_tokens: int = 0
    queued_ns: int | None = None
    retry_after_s: int | None = None


class Report(msgspec.Struct, tag=True):
    """One turn of the engine. Its audit entry is in the spool before this is sent."""

    accepted: list[str]
    yielded: list[str]
    tokens: list[int]  # one for each of `yielded`
    ends: list[Ended]
    running: int
    waiting: int
    free_blocks: int
    prompt_tokens: int  # of the requests admitted for the first time
    cached_tokens: int  # of those prompt tokens
    preemptions: int
    decision_ns: int | None
    fallback: bool
    recorded: bool


Command = Submission | Abort
Notice = Ready | Failed | Report

_encoder = msgspec.msgpack.Encoder()
commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
notices: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def framed(message: Command | Notice) -> bytes:
    body = _encoder.encode(message)
    return LENGTH.pack(len(body)) + body
