"""How a model is prompted, and how what it writes is read."""
