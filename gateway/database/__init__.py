"""What must last: issued keys, teams and usage, in SQLite or PostgreSQL. It is imported only if one is named."""

from tokenway.gateway.database.database import Database

__all__ = ["Database"]
