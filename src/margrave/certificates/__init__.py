"""Proved radii and their record."""
