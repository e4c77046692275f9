"""`nki.language`: NumPy-like operations, each lowered to instructions."""
