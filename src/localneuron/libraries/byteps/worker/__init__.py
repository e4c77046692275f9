"""A worker. Its ranks reduce in shared memory, and the last of them (the root) talks to the servers."""
