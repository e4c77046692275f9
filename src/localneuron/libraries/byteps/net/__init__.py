"""The networking that all roles share: sockets, authentication, messages and membership."""
