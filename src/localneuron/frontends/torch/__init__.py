"""PyTorch: a lazy `xla` device, its lowerings to StableHLO, and `trace` on top of them."""
