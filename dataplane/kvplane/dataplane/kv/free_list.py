"""The unused blocks of a pool."""


class FreeList:
    def __init__(self, blocks: int) -> None:
        self._returned: list[int] = []
        self._never_used = range(blocks)

    def __len__(self) -> int:
        return len(self._returned) + len(self._never_used)

    def take(self, count: int) -> list[int]:
        """Up to `count` blocks. Used ones go first, so memory is touched only as load requires."""
        kept = max(0, len(self._returned) - count)
        blocks = self._returned[kept:]
        del self._returned[kept:]
        if missing := count - len(blocks):
            blocks += self._never_used[:missing]
            self._never_used = self._never_used[missing:]
        return blocks

    def give_back(self, blocks: list[int]) -> None:
        self._returned += blocks
