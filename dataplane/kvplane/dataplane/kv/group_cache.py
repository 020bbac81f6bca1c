"""What the ledger asks of the cache of a kind of layer group whose blocks have one holder at most.

Groups with full attention share their blocks, and have prefix_cache.py. A hit is a number of
*rows*, that is of full blocks of tokens, and every kind of group must be able to restore it.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.pool import Reclaimable

LookUp = Callable[[Account, int], int]
"""A waiting account's longest hit of up to so many rows. If that is lost, the account is stale."""


class Gap(NamedTuple):
    """An entry of a table that needs a new block, with a copy of `source`."""

    table: "array[int]"
    place: int
    source: int


class GroupCache(Reclaimable, Protocol):
    def look_ups(self) -> LookUp:
        """Good until the cache next changes."""

    def forget(self, account: Account) -> None:
        """It no longer waits for its hit."""

    def take(self, account: Account) -> list[Gap]:
        """Give it the idle blocks of its hit. The others must be copied."""

    def publish(self, account: Account, rows: range) -> None:
        """A launched step fills these rows, and their tokens are known."""

    def release(self, account: Account) -> None:
        """It is evicted, or ends."""

    def close(self, account: Account) -> None:
        """It has ended, and holds nothing."""

    def drop(self, hashes: list[bytes]) -> list[int]:
        """Forget what is idle of these rows, and return its blocks."""
