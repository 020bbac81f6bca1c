"""The audit's tables, and all that writes them."""
