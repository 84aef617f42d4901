"""The tensor code of the transformers adapter. Importing any module here imports torch."""
