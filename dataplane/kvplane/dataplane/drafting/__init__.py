"""The drafters, which guess how a request goes on. The sampler verifies their guesses."""
