"""A node's end of its links to routers."""
