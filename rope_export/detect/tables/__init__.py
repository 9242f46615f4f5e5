"""Reads the cos and sin tables of a rotation: their values, frequencies, positions and precision."""
