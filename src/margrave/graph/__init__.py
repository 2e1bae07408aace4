"""A model as a small frozen graph that owns its weights."""
