"""Sharded checkpoints in NxD's layout, and their converters."""
