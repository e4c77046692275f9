"""Custom C++ operators: built by the host's compiler against `include/`, and run through ctypes."""
