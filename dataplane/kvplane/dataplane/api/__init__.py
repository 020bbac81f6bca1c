"""The front end: HTTP and gRPC adapters over one request type."""
