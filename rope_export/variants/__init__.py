"""The one algebra that every RoPE goes through, and the DINOv3 and TarFlow drop-in modules."""
