"""Compare executions with fp32: drift, overflows and NaNs, gradients that underflow, and lost updates."""
