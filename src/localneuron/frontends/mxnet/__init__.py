"""MXNet on Inf1, without MXNet: its symbol and parameter files are read directly."""
