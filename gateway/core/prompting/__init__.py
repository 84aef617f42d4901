"""From what a client sent to the token ids that a model is given."""
