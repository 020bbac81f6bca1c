"""Models: their files, their layers, and the executor that runs them."""
