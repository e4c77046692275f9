"""`nki.language`: tensors, grids, loops, and functions that wrap instructions."""
