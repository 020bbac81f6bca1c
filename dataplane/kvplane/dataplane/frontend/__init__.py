"""A node's first process: HTTP and gRPC adapters over one request type."""
