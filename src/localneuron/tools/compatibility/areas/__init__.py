"""One module for each area, with its `NOT_BUILT`, `BEHAVIOURS` and `NO_EFFECT` rows."""
