"""Metrics, traces and the request log, made from the engine's reports."""
