"""Runs transformers' own model of an architecture, with our paged attention registered in it."""

import os

# transformers would otherwise fetch kernels from the hub, and run them. It reads this on import.
os.environ["USE_HUB_KERNELS"] = "NO"
