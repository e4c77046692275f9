"""What watches a simulation: the journal, counters, profiles, snapshots and numerics."""
