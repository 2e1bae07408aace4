"""The audit: attacks in a cascade, verdicts and masking checks."""
