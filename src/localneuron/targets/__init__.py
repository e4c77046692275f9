"""Chips, instances, releases and number formats, as data."""
