"""The installed transformers as an oracle: what a model's attention layers really do to q and k."""
