"""What every role uses to talk: sockets, authentication, messages and membership."""
