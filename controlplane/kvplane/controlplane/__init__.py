"""The scheduler: the policy, its gRPC service and the audit database."""
