"""Running a graph on a provider. Runtimes never judge the numbers, and never import torch."""
