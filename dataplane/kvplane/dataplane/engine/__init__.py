"""The engine loop. It has no torch, so it runs with a fake model as well as a real one."""
