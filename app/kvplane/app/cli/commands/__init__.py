"""One module for each command. The CLI imports only the one that it runs."""
