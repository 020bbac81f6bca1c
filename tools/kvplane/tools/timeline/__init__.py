"""The timeline page: a read-only view of the audit."""
