"""The models on offer: their settings, and what is loaded for each."""
