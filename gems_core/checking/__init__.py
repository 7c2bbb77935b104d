"""Judging results against stock PyTorch, checking indices, and saving the calls that fail."""
