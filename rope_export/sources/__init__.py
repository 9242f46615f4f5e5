"""Turns a source into RoPEs.

A source is a built-in's name, a spec file, a config.json or a Hugging Face id.
"""
