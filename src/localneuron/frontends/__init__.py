"""Front ends turn a framework's program into graphs."""
