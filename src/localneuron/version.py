"""localneuron's own version. Those of AWS's packages are in `targets/releases.py`."""

LOCALNEURON = "0.1.0"
