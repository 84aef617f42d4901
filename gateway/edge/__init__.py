"""The process as the outside sees it: HTTP, keys, limits, metrics and logs."""
