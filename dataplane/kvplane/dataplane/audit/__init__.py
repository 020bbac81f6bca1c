"""The node's side of the audit: the spool on disk, and shipping it to a scheduler."""
