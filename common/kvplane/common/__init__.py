"""What any of our programs needs: errors, logs, TLS, tokens, tracing, children and files."""
