"""Verifiers: sound bounds on a frozen graph."""
