import subprocess
import sys

SCRIPT = """
import gc, sys
from kvplane.common import garbage

garbage._SMALL, garbage._GROWTH = 20_000, 600_000
garbage.keep_pauses_short()
loaded = sys.getallocatedblocks()
streams = [[] for _ in range(100_000)]
before = gc.get_stats()[2]["collections"]
largest = 0
for _ in range(12):
    streams = [[] for _ in streams]
    if {leaks}:
        for stream in streams:
            stream.append(stream)
    largest = max(largest, sys.getallocatedblocks() - loaded)
print(gc.get_stats()[2]["collections"] - before, largest)
"""


def churn(leaks):
    """Return the number of full collections, and the largest heap."""
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT.format(leaks=leaks)])
    return map(int, printed.split())


def test_a_large_heap_that_only_turns_over_is_not_walked():
    collections, _ = churn(leaks=False)
    assert collections == 0


def test_garbage_in_cycles_is_still_collected():
    _, largest = churn(leaks=True)
    assert largest < 1_700_000, "all of it would be 2,400,000"
