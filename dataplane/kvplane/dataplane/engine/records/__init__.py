"""What happened in each turn of the engine, for the audit and for the front end."""
