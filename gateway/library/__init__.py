"""The Python API: the HTTP API's operations, with no server. `tokenway` exports what is public of it."""
