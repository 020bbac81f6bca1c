"""What nodes, schedulers and the database assume of each other's clocks."""

from datetime import timedelta

CLOCK_TOLERANCE = timedelta(minutes=1)
"""Of two clocks that differ by more, one is wrong."""
