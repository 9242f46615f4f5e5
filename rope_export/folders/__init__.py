"""Models as people keep them: a folder, or a repository on the Hub, with ONNX files and their settings."""
