"""HTTP/1.1, on uvicorn. No other package knows uvicorn, whose insides this one extends."""
