"""The HTTP door: the protocol, the API on it, the life of its processes, and what they tell of their work."""
