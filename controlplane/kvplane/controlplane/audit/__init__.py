"""The audit database: segments as nodes wrote them, and tables for people to query."""
