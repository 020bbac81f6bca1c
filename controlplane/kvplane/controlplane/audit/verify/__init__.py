"""Whether the audit is whole, and whether its plans are sound."""
