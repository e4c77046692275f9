"""Our own CPU kernels for matmuls, convolutions, attention and reductions, which XLA calls.

XLA packs a weight again in every call, and cannot fuse a bias, a residual or a rounding into a matmul.
`selection` and `fusion` choose the kernels, each kernel writes LLVM IR, and `jit` compiles it. These run on
the host, and have nothing to do with the NKI kernels in `localneuron.kernels`.
"""
