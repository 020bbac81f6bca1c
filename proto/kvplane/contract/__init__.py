"""What a node and a scheduler agree on: snapshots, plans, settings and records."""
