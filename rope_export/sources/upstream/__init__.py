"""Asks the installed transformers ("upstream") what a model's attention layers really do to q and k."""
