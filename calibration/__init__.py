"""Fit the cost model's constants to AWS's published measurements, and score it on held-out groups."""
