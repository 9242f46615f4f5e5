"""From a built-in's name, a spec file, a config.json or a Hugging Face id to resolved RoPEs."""
