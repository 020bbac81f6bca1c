"""The gRPC services and their generated stubs. `make stubs` rewrites the stubs."""
