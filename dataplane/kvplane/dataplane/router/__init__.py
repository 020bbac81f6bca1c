"""The router: the node's own front end, over many engines."""
