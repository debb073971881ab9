"""Compiled steps and CUDA graphs, applied from outside to any policy."""
