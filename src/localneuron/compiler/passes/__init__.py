"""The compiler's passes. Each takes a program and the options, and returns a program."""
