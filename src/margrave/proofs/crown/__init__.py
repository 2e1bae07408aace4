"""Linear bounds: CROWN, and alpha-CROWN with its optimised slopes."""
