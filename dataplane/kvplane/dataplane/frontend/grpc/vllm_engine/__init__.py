"""`vllm.grpc.engine.VllmEngine`, the service through which gateways drive vLLM."""
