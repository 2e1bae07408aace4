"""Proved Lipschitz bounds and, apart from them, estimates for training."""
