"""The processes of a node, and starting and stopping them in order."""
