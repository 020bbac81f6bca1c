"""Several simulated nodes behind routers."""
