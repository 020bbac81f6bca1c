"""Who may call a node, and as whom."""
