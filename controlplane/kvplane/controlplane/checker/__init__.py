"""Confirms that a plan keeps the rules, and that each of its reasons is true.

It counts blocks and slots with the contract's `Footprint` and `Occupancy`, as everyone does. All
other arithmetic is its own, written from docs/scheduling.md, so that a slip in a policy shows as
a disagreement. import-linter keeps the two apart.
"""
