"""Whole models: load, patch, feed, export, and compare with eager PyTorch."""
