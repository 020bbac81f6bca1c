"""What a model is: its config, its layers, its family and its weights."""
