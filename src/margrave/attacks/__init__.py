"""Attacks, for training and audits."""
