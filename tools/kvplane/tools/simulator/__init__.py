"""The real engine, ledger and policy around a fake model."""
