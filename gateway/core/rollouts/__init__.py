"""Conversations in which each prompt extends the last, token for token."""
