"""The compiler, which turns a graph and flags into a NEFF.

`pipeline` lists its passes, `refusals` the operators that it refuses, and `limits` its limits on size.
"""
