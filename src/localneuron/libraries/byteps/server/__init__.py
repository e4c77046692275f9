"""The server, which adds what the workers push and sends the sum back."""
