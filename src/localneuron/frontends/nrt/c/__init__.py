"""The C libraries: headers and shims that are generated from one declaration, and the calls behind them."""
