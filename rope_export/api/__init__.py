"""What the commands do, returning data. `rope_export` offers these functions under its own name."""
