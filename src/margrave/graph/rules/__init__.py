"""How each allowed PyTorch operation becomes nodes of the graph. All others are refused."""

from margrave.graph.rules import activations, einsum, movement, pooling, products  # noqa: F401
