"""Confirms that a plan keeps the rules, and that each of its reasons is true."""
