"""The NKI front ends. A kernel runs as ordinary Python, and records instructions as it goes.

`toplevel` is the `nki` package. The rest is `neuronxcc.nki`: `core` is its tracer, and `language`, `isa`,
`allocation` and `kernel` are its surface. The instruction list, checker, replay and timing are in
`localneuron.kernels`.
"""
