"""How many nodes some traffic needs."""

from collections.abc import Callable

MOST_NODES = 1024


def fewest_nodes(sustains: Callable[[int], bool], guess: int, requests: int) -> int | None:
    """A number that sustains it, where one fewer does not. None if a node for each is too few."""
    most = min(requests, MOST_NODES)
    too_few = 0
    enough = min(guess, most)
    while not sustains(enough):
        if enough == most:
            return None
        too_few = enough
        enough = min(2 * enough, most)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if sustains(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def in_words(nodes: int | None) -> str:
    if nodes is None:
        return "No number of nodes sustains this traffic. The run below shows what falls short."
    if nodes == 1:
        return "One node sustains this traffic."
    return f"This traffic needs {nodes:,} nodes. With {nodes - 1:,} it is not sustained."
