"""Runs batches on a device: workers, tensor parallelism, back ends and memory sizing."""
