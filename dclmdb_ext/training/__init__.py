"""Embedding training: the epoch loop, sampling, optimisers, checkpoints and data parallelism."""
