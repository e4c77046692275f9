"""The IR: StableHLO as a graph of immutable nodes, with ways to build, rewrite, print and read it."""
