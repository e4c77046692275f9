"""A kernel as a list of instructions, which can be checked, replayed, timed and stored in a graph.

Nothing here knows the language that the kernel was written in.
"""
