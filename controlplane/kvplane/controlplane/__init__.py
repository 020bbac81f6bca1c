"""The scheduler: the policy, its checker, the gRPC service and the audit database."""
