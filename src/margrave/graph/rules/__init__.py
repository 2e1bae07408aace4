"""How each allowed PyTorch operation becomes nodes of the graph. All others are refused."""
