"""Runs the eager model as the reference that an exported file is compared with."""
