"""Lazy tensors, which record a graph instead of computing, and the step that executes that graph."""
