"""Loads a model from a transformers, timm or diffusers folder, or from a Python function."""
