"""Alembic revisions of the audit database. A released revision never changes."""
