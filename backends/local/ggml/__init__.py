"""The native calls of the llama.cpp adapter. Importing any module here loads llama.cpp."""
