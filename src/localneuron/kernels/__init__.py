"""A NeuronCore kernel as a list of instructions, with its checker, replay, timing and stored format.

Nothing here knows the language that the kernel was written in, so every NKI front end shares it. The host's
own CPU kernels are in `localneuron.host.cpu_kernels`.
"""
