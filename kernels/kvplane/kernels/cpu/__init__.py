"""The C back end, compiled for the host on first use."""
