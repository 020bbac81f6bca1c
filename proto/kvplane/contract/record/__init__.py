"""The stored formats of the audit record."""
