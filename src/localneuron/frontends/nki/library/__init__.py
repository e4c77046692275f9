"""The kernels that the SDK ships, written in the language itself so as to be checked and timed alike."""
