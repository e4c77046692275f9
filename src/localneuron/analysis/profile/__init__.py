"""The web view of a profile."""
