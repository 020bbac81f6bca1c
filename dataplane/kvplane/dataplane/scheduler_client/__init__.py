"""Where plans come from: a remote scheduler, its replicas, or the fallback."""
