"""Randomised smoothing (Cohen et al., 2019): guarantees that hold with a stated probability."""
