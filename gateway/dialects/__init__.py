"""One package or module for each wire format."""
