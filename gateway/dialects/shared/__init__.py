"""The pieces that several wire formats have in common."""
