"""A node's part in moves: it gives a request's KV to a peer, or fetches it from one."""
