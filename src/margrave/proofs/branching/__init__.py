"""Branch and bound: split the domain until linear bounds prove every part."""
