"""The DINOv3 and TarFlow drop-in modules, and the grid positions that they share with the graphs."""
