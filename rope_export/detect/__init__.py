"""Finds RoPE in a graph by what it does, not by how it is spelt. Nothing here imports torch."""
