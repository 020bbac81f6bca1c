"""KV block accounting: the ledger and its prefix cache."""
