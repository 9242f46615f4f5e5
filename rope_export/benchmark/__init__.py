"""Timing our graphs beside the stock export."""
