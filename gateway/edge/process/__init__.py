"""The life of a gateway: its sockets, its workers, reloading, and shutting down."""
