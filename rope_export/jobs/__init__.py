"""The steps of the commands: building, repairing and verifying one graph."""
