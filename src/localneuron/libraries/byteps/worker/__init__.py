"""A worker: its ranks add up in shared memory, and the last of them talks to the servers."""
