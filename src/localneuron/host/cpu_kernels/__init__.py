"""Machine code of our own for matmuls and convolutions, which XLA calls in place of its own.

XLA packs a weight anew in every call, and cannot fuse a bias, a residual or a rounding into a product.
"""
