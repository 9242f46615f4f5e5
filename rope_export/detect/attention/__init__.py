"""Finds the attention layers of a graph, and cuts each out between its projections."""
