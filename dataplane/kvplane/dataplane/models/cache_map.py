"""Where in the pool's blocks each layer keeps its keys and values, or its recurrent state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvplane.common.errors import SettingsError
from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.layer import Mixer
from kvplane.dataplane.models.blocks.recurrent import Recurrent
from kvplane.dataplane.models.groups import LayerGroups

STATE_ITEM_BYTES = 4


class Place(NamedTuple):
    group: int
    layer: int  # within the group
    column: int  # of a page that several layers share
    window: int
    owner: int  # the layer that writes it


@dataclass(frozen=True)
class CacheMap:
    """All workers have the same groups, though their pages may differ in width."""

    groups: LayerGroups  # of pages
    page_heads: int
    page_head_size: int
    places: dict[int, Place]  # by attention layer
    first_lines: dict[int, int]  # by recurrent layer
    state_lines: int
    line_size: int

    @classmethod
    def of(cls, mixers: Sequence[Mixer], longest_context: int) -> "CacheMap":
        """Layers that are narrower than the widest share a page with their like."""
        attending = {i: mixer for i, mixer in enumerate(mixers) if isinstance(mixer, Attention)}
        _require_lenders(attending)
        owners = {layer: mixer for layer, mixer in attending.items() if not mixer.borrows}
        widest = max(mixer.widest_kv for mixer in owners.values())
        page_windows: list[int] = []
        last_page: dict[tuple[int, int], int] = {}
        seen: Counter[tuple[int, int]] = Counter()
        seats = {}
        for layer, mixer in owners.items():
            # A window that spans the whole context hides nothing.
            window = mixer.window if mixer.window < longest_context else FULL_ATTENTION
            kind = window, mixer.widest_kv
            seat = seen[kind] % (widest // mixer.widest_kv)
            seen[kind] += 1
            if seat == 0:
                last_page[kind] = len(page_windows)
                page_windows.append(window)
            seats[layer] = last_page[kind], seat
        groups = LayerGroups.of(page_windows)

        places = {}
        latest = {}
        for layer, mixer in attending.items():
            if not mixer.borrows:
                page, seat = seats[layer]
                group, index = groups.places[page]
                column = seat * mixer.heads.kv * mixer.head_size
                latest[mixer.window] = Place(group, index, column, page_windows[page], owner=layer)
            places[layer] = latest[mixer.window]
        pages = (((seats[i][1] + 1) * m.heads.kv, m.head_size) for i, m in owners.items())
        page_heads, page_head_size = max(pages, key=lambda page: page[0] * page[1])

        first_lines = {}
        state_lines = 0
        line_size = 0
        for layer, each in enumerate(mixers):
            if isinstance(each, Recurrent):
                assert line_size in (0, each.value_size)
                first_lines[layer] = state_lines
                state_lines += each.shape.lines
                line_size = each.value_size
        return cls(
            groups=groups,
            page_heads=page_heads,
            page_head_size=page_head_size,
            places=places,
            first_lines=first_lines,
            state_lines=state_lines,
            line_size=line_size,
        )

    def shape(self, blocks: int, block_size: int) -> tuple[int, ...]:
        return (self.groups.layers, 2, blocks, self.page_heads, block_size, self.page_head_size)

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        return 2 * self.groups.layers * self._page_bytes(block_size, itemsize)

    def state_blocks(self, block_size: int, itemsize: int) -> int:
        """That one request's state takes, in a cache with items of that size."""
        if not self.state_lines:
            return 0
        page = self._page_bytes(block_size, itemsize)
        line = self.line_size * STATE_ITEM_BYTES
        if page < line or page % STATE_ITEM_BYTES:
            least = -(-line // self._page_bytes(2, itemsize)) * 2
            raise SettingsError(
                f"--block-size is {block_size}, so a block's pages of {page} bytes cannot hold "
                f"this model's recurrent state, which comes in lines of {line}. Choose an even "
                f"size of {least} or more."
            )
        return -(-self.state_lines // (2 * self.groups.layers * (page // line)))

    def _page_bytes(self, block_size: int, itemsize: int) -> int:
        return self.page_heads * block_size * self.page_head_size * itemsize


def _require_lenders(attending: dict[int, Attention]) -> None:
    windows = set()
    for layer, mixer in attending.items():
        if mixer.borrows and mixer.window not in windows:
            raise ValueError(f"layer {layer} reuses KV, but no earlier layer is of its kind")
        windows.add(mixer.window)
