"""The gateway: everything between HTTP and token ids."""
