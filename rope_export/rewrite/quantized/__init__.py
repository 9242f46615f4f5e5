"""Rewrites of quantized files."""
