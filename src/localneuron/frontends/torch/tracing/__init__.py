"""Tracing: record a function, compile it to a NEFF, and wrap the NEFF in a ScriptModule."""
