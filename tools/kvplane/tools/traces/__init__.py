"""Workload traces, and their file formats."""
