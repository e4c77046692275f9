"""The `neuronxcc.nki` front end. A kernel runs as ordinary Python, and records instructions as it goes.

`core` is the tracer. `language`, `isa`, `allocation` and `kernel` are the SDK's surface on top of it. The
instruction list, checker, replay and timing are in `localneuron.kernels`.
"""
