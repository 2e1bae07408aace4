"""Bounds that use the shape of an l2 ball: SDP-CROWN and a semidefinite programme."""
