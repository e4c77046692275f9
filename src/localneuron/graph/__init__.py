"""The IR: StableHLO as a graph of immutable nodes, with ways to build, rewrite, print and read it."""

# `ir` and `ops` name each other, since nodes have arithmetic operators. This order resolves the pair.
from localneuron.graph import ir, ops

__all__ = ["ir", "ops"]
