"""A model's tokenizer and templates, from a folder, the Hub or a GGUF file."""
