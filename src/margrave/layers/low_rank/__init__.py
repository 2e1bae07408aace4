"""Layers whose weight is a product of thin factors."""
