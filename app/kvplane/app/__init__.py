"""Where the planes are wired together: the command line, settings and processes."""
