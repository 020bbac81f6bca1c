"""GGUF files. A file's header becomes an ordinary model folder, which points at its tensors."""
