"""Diagnostics of attention and of ranks, for reports and training logs."""
