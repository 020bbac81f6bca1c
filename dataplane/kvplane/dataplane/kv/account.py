"""The two things that hold KV blocks: a request's account, and a run of the prefix cache."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.prefix_hashes import Hasher

NO_BLOCK = -1
"""In a block table, where a sliding-window group has given its block back."""


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive full blocks whose KV has been written, in the groups with full attention."""

    id: int  # 0 for the root
    parent: "Run | None"
    end: int  # blocks from the start of the prefix to the end of this run
    hashes: list[bytes]  # each covers the whole prefix up to its block
    blocks: list[int]  # for each hash, one of each group
    tokens: "array[int]"
    members: set["Account"] = field(default_factory=set)  # who holds it, or waits and hits it
    holders: int = 0
    children: dict[bytes, "Run"] = field(default_factory=dict)  # by their first hash

    def path(self) -> Iterator["Run"]:
        """This run and its ancestors, without the root."""
        run = self
        while run.parent is not None:
            yield run
            run = run.parent


@dataclass(eq=False, slots=True)
class Account:
    """One request's tokens, and the blocks that hold their KV.

    A table has a row for each `block_size` tokens and a column for each layer group, row by row.
    """

    tokens: "array[int]"
    prompt_tokens: int
    prompt_blocks: int  # full blocks of the prompt
    hasher: Hasher  # has been fed its scope, and the blocks of `hashes`
    leaf: Run  # the end of its cached blocks; while it waits, of its cache hit
    number: int = 0
    images: Sequence[ImageSpan] = ()
    computed: int = 0
    # Empty exactly while it waits. An array, since each step copies it for the kernels.
    table: "array[int]" = field(default_factory=lambda: array("i"))
    # The blocks of its recurrent state, while it is resident. Batches refer to the array.
    state: "array[int]" = field(default_factory=lambda: array("i"))
    hashes: list[bytes] = field(default_factory=list)
    reads_cache: bool = True
    hit: int = 0  # while it waits: the rows that the cache can restore in every group
    kv_hit: int = 0  # and those that it can in the groups with full attention
    published: int = 0  # while it is resident: the rows that the cache has been offered
    awaits: bytes | None = None  # the hash that would lengthen its cache hit
    brought: int = 0  # tokens whose KV another node has sent, in a parcel
    swapped: int = 0  # tokens whose KV is in `swap_table`
    swap_table: list[int] = field(default_factory=list)  # for `table`, and then for `state`
