"""The persistent cache of just-in-time compiles."""
