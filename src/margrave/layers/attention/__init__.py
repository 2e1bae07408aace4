"""Attention in any library: where its weights are, and how steep it is."""
