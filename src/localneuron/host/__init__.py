"""Compute a NEFF's values on this machine. Nothing here changes what the device would compute."""
