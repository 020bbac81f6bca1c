"""What the engine asks of a model: one flat, ragged batch a step, on any device."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Protocol

from kvplane.contract.cost import Work
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.sampling import Logprobs, SamplingParams

NO_TOKEN = -1
"""What is drawn for a row whose logits are not numbers. Its request fails."""


class GrammarError(Exception):
    """A grammar cannot be compiled. The message may quote it."""


class Grammar(Protocol):
    """Where one request's output stands in its grammar."""

    @property
    def complete(self) -> bool:
        """No token may follow but one that ends the text."""

    @property
    def fault(self) -> str:
        """Why it cannot go on, or nothing. It may quote the grammar."""

    def allowed(self) -> bytes:
        """A bit for each token that may come next, the lowest bit first. Empty if any may."""

    def take(self, token: int) -> None: ...

    def ahead(self) -> "Grammar":
        """A copy to take over a draft. It has a fault once it cannot tell what is allowed."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class SamplerState:
    """What the sampler reads of a request that needs more than a plain draw.

    It follows the request's tokens and not its KV, so an eviction changes nothing.
    """

    sampling: SamplingParams
    tokens: "array[int]"  # the request's own, which grow
    prompt_tokens: int
    stop_token_ids: frozenset[int]
    grammar: Grammar | None = None


class PromptStretch(NamedTuple):
    """The positions of a row's chunk whose logits give its prompt's logprobs."""

    first: int
    following: Sequence[int]  # the prompt's next token, for each position from `first` on
    alternatives: int


ImageKey = tuple[str, bytes, int]
"""Names an encoder's output: the request's cache scope, and the span's digest and length."""


class RowImage(NamedTuple):
    key: ImageKey
    span: ImageSpan


@dataclass(slots=True)
class Batch:
    """A chunk of consecutive tokens for each of some requests. A decode is a chunk of one.

    With G layer groups, the token at position p of row r has group g's KV in block
    `block_tables[r][p // block_size * G + g]`. An entry behind a window is -1. Rows may share
    blocks that lie wholly before their starts. The tables are the ledger's own, so they must be
    read during `forward` and never changed.

    With recurrent layers, row r's state is in the blocks `state_tables[r]`. A row that starts at 0
    begins a new one. The step takes it on in place, so no position may be run twice. Each of the
    `checkpoints` gets a copy of the state as it is just after its token.

    A token id of `-1 - r` stands for the r-th token that the step before drew. So a step can be
    queued while that token is still on the device.

    A decode with a draft is a chunk of its last token and the draft. The row yields the draws at
    those positions, up to and including the first that differs from the draft. It may yield fewer,
    but one at least.

    Before the pass, the runner drops the encoder's outputs in `forgets` and makes those in
    `encodes`. It then has one for every span that a row's chunk reaches into.
    """

    token_ids: list[int] = field(default_factory=list)  # every row's chunk, end to end
    starts: list[int] = field(default_factory=list)  # tokens already in KV, by row
    lengths: list[int] = field(default_factory=list)
    block_tables: list[Sequence[int]] = field(default_factory=list)
    sampling: list[SamplingParams | None] = field(
        default_factory=list
    )  # None: the row yields no token
    state_tables: list[Sequence[int]] = field(default_factory=list)  # none without such layers
    checkpoints: dict[int, Sequence[int]] = field(default_factory=dict)  # by index in `token_ids`
    work: Work = field(default=Work(0, 0, 0, 0))
    states: dict[int, SamplerState] = field(default_factory=dict)  # by row
    prompt_stretches: dict[int, PromptStretch] = field(default_factory=dict)  # by row
    drafts: dict[int, int] = field(default_factory=dict)  # by row: the length of its draft
    images: dict[int, Sequence[RowImage]] = field(default_factory=dict)  # by row: all its prompt's
    encodes: list[RowImage] = field(default_factory=list)
    forgets: list[ImageKey] = field(default_factory=list)
    scored: list[int] | None = None  # stands in for what `wanted` would say

    def add(
        self,
        tokens: list[int],
        start: int,
        table: Sequence[int],
        sampling: SamplingParams | None,
        state_table: Sequence[int] = (),
    ) -> None:
        self.token_ids += tokens
        self.starts.append(start)
        self.lengths.append(len(tokens))
        self.block_tables.append(table)
        self.sampling.append(sampling)
        if state_table:
            self.state_tables.append(state_table)

    def reaches(self, row: int, span: ImageSpan) -> bool:
        """Whether the row's chunk has any of the span's tokens."""
        start = self.starts[row]
        return start < span.end and span.start < start + self.lengths[row]

    def wanted(self) -> list[int]:
        """The indexes in `token_ids` whose logits are needed, in rising order."""
        if self.scored is not None:
            return self.scored
        ends = zip(accumulate(self.lengths), self.sampling, strict=True)
        if not self.drafts:
            return [end - 1 for end, how in ends if how is not None]
        return [
            index
            for row, (end, how) in enumerate(ends)
            if how is not None
            for index in range(end - 1 - self.drafts.get(row, 0), end)
        ]

    def drafted(self) -> dict[int, list[int]]:
        """The tokens of each draft, by row."""
        ends = list(accumulate(self.lengths)) if self.drafts else []
        return {
            row: self.token_ids[ends[row] - length : ends[row]]
            for row, length in self.drafts.items()
        }


@dataclass(slots=True)
class StepOutput:
    """What a step gave: a token for a row that samples, and more if its draft was accepted."""

    tokens: list[int]  # every row's, end to end
    counts: list[int]  # of tokens, for each row of the batch
    failed: list[int] = field(default_factory=list)  # rows whose logits were not numbers
    unencoded: list[int] = field(default_factory=list)  # rows whose image the encoder failed on
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by index in `tokens`
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by row
    encode_ns: int = 0  # the encoder's part of the step, where the host can time it

    @classmethod
    def of_draws(
        cls,
        batch: Batch,
        drawn: list[int],
        logprobs: Mapping[int, Logprobs] | None = None,
        checked: Mapping[int, int] | None = None,
    ) -> "StepOutput":
        """From a draw for each token that the batch wants. `logprobs` go by index in `drawn`.

        For some rows, `checked` says that only so many tokens of the draft can be accepted.
        """
        if not batch.drafts and NO_TOKEN not in drawn:
            counts = [1] * len(drawn)
            if len(drawn) < len(batch.sampling):
                counts = [int(how is not None) for how in batch.sampling]
            return cls(tokens=drawn, counts=counts, logprobs=dict(logprobs or {}))
        output = cls(tokens=[], counts=[0] * len(batch.sampling))
        drafts = batch.drafted()
        first = 0
        for row, how in enumerate(batch.sampling):
            if how is None:
                continue
            draft = drafts.get(row, [])
            sound = checked.get(row, len(draft)) if checked else len(draft)
            kept = _verified(drawn[first : first + sound + 1], draft)
            if not kept:
                output.failed.append(row)
            output.counts[row] = len(kept)
            for draw, token in enumerate(kept, first):
                if logprobs and draw in logprobs:
                    output.logprobs[len(output.tokens)] = logprobs[draw]
                output.tokens.append(token)
            first += len(draft) + 1
        return output


def _verified(draws: list[int], draft: list[int]) -> list[int]:
    """A failed draw after the first is left out, for the next step to meet as a plain one would."""
    last = 0
    while last + 1 < len(draws) and draws[last] == draft[last]:
        last += 1
    return draws[: last if draws[last] == NO_TOKEN else last + 1]


class DraftAsk(NamedTuple):
    """A decode that may have a draft. Its blocks have room for one."""

    number: int  # of the request
    tokens: "array[int]"  # the request's own: read them, and never change them
    most: int
    read: int  # how many of its tokens the drafter has been through since it got these blocks
    block_table: Sequence[int]
    sampling: SamplingParams
    state: SamplerState | None
    scope: str = ""  # of its prefix cache: work is shared only within one


class Drafter(Protocol):
    """Guesses how requests go on, each from its own tokens. A wrong guess costs only time."""

    @property
    def most_tokens(self) -> int:
        """`num_speculative_tokens`."""

    @property
    def keeps_kv(self) -> bool:
        """If so, it pays for each token that it has yet to read."""

    @property
    def tokens_read(self) -> int:
        """So far, of the requests' own. It may read fewer than they lag, as after a prefix hit."""

    def propose(self, asks: Sequence[DraftAsk]) -> list[list[int]]:
        """A draft for each, which may be short or empty. The step before has landed."""

    def forget(self, number: int) -> None:
        """The request has ended."""


Copies = list[tuple[int, int]]
"""Blocks to copy, as (from, to)."""


class BlockStore(Protocol):
    """The pool's blocks as bytes, for another node. A copy waits for the steps that are queued."""

    @property
    def shard_bytes(self) -> Sequence[int]:
        """Each worker's part of a block."""

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        """For each worker."""

    def write_blocks(self, blocks: list[int], shards: list[bytes]) -> None:
        """`shards` are what `read_blocks` gave for as many blocks."""


class Runner(Protocol):
    """A step is `forward`, `sample` and `collect`, in that order.

    The next step's `duplicate` and `forward` may come before `collect`, which keeps the device
    busy. Its `sample` comes after, so penalties and grammars know every earlier token.
    """

    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        """Copy blocks from the pool to swap space, and after that from swap space to the pool."""

    def duplicate(self, copies: Copies) -> None:
        """Copy blocks within the pool. No block is both read and written."""

    def forward(self, batch: Batch) -> None:
        """Queue the model's pass. It may still be running when this returns."""

    def sample(self, batch: Batch) -> None:
        """Queue the draws for the last `forward`."""

    def collect(self) -> StepOutput:
        """Wait for the last `sample`, and for nothing that was queued after it."""
