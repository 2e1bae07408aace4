"""Local bounds on a frozen graph."""
