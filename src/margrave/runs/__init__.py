"""Run folders and sweeps."""
