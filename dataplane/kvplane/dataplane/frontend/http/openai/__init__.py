"""OpenAI's request and response shapes, with vLLM's extensions."""
