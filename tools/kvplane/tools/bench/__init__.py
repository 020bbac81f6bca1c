"""The load generator behind `kvplane bench`."""
