"""The forms that an answer can be held to."""
