"""Commands, for `python -m`."""
