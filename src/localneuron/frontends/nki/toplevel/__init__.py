"""The top-level `nki` package, whose instructions take `dst` first.

A kernel runs as plain Python, once for each core. Every tensor is a strided view, so each call of `nki.isa`
becomes an instruction of `localneuron.kernels` at once.
"""
