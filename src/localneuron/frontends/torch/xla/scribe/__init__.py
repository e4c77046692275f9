"""`xla_hlo_call`: HLO written by hand, one instruction at a time."""
