"""Profiles: a device's (`ntff`), a process's (`trace`), capturing them, and the formats of other viewers."""
