"""Files that run without margrave."""
