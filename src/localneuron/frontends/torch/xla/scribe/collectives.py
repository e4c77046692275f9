"""Collectives in hand-written HLO."""

INSTRUCTIONS: dict = {}
