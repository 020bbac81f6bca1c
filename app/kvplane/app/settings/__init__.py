"""The commands' flags, by subject. Their names follow vLLM's where it has one."""
