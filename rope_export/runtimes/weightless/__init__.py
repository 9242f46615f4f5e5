"""Evaluates a graph's shapes, masks and tables node by node, without reading its weights."""
