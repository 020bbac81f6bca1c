"""Keeping Python's full garbage collections out of running streams.

A full collection stops the process while it walks every object: about 0.4 s with 10,000 open
streams, though it finds next to nothing, since counting references frees what a request leaves.
So while the heap is large, one runs only when the heap has grown a lot since the last.
"""

import gc
import sys

# In the allocator's blocks, of which there is about one for each object.
_SMALL = 250_000  # walking so many takes some tens of milliseconds
_GROWTH = 4_000_000  # a few hundred megabytes
_NEVER = 2**31 - 1


def keep_pauses_short() -> None:
    """Call this once a process has loaded its libraries. What it holds by then is never walked."""
    gc.freeze()
    loaded = sys.getallocatedblocks()
    young, middle, full = gc.get_threshold()
    due = _GROWTH

    def after_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal due
        if phase == "start" or info["generation"] == 0:
            return
        heap = sys.getallocatedblocks() - loaded
        if info["generation"] == 2:
            due = 2 * heap + _GROWTH
        gc.set_threshold(young, middle, _NEVER if _SMALL < heap < due else full)

    gc.callbacks.append(after_collection)
