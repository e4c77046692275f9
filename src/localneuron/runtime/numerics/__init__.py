"""Find where a graph drifts under the device's rounding, and what cures it."""
