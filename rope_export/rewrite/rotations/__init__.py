"""Rewrites that replace or move a rotation."""
