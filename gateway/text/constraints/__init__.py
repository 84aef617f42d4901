"""What an answer can be made to fit: a JSON Schema, a regular expression, or one of some strings."""
