"""A request, from its prompt to its deltas: the one path that joins the text layer to the fleet."""
