"""From tile IR to thread IR."""
