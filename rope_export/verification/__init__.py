"""Gathers the evidence on a graph. Each kind of evidence has a folder."""
