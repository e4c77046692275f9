"""HLO snapshots: one execution's graph and tensors, kept so that it can be run again."""
