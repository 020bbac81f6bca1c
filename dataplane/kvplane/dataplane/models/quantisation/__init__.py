"""Which format each weight has, from configs and flags alone, and so without torch."""
