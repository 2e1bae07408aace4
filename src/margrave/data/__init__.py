"""Readers for users' data, and the splits that they give."""
