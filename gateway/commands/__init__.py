"""The `tokenway` command: one module for each of its subcommands."""
