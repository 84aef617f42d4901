"""Templates, tokens and text. Pure and synchronous once loaded."""
