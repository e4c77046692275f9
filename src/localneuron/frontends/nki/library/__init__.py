"""The kernels that the SDK ships. They are written in NKI, so they are checked and timed as a user's are."""
