"""The torch back end. It runs on any device, and defines what the others must compute."""
