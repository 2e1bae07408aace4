"""Proved global Lipschitz bounds."""
