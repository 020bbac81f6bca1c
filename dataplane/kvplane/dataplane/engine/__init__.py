"""A node's second process: it applies the scheduler's plans, step by step."""
