"""The kernel language. A kernel runs as ordinary Python, and records instructions as it goes."""
