"""From a graph and flags to a NEFF."""
