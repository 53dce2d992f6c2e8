"""Replay of repeated tensor computations from CUDA graphs. It knows nothing of models or pieces."""
