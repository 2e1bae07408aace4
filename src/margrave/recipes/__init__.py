"""Recipes: their schema, the bundled ones, and the objects that they describe."""
