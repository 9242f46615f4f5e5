"""Finds the nodes that rotate q and k, and which channels they pair."""
