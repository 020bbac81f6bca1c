"""The node: requests, KV memory, the model and the APIs."""
