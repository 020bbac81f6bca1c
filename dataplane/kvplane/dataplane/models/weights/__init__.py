"""From a model's name to each worker's shard of its tensors."""
