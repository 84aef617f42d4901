"""The API over HTTP: its routes, and the way of one request from its key to its reply."""
