"""Each command's settings, as dataclasses whose fields are flags. Names follow vLLM's."""
