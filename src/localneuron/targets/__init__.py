"""Chips, instances and number formats, as data."""
