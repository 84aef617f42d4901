"""The first tables."""

import secrets

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Index, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    counters = op.create_table(
        "tokenway_counters",
        Column("name", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("secret", Text, nullable=False),
    )
    op.create_table(
        "tokenway_records",
        Column("kind", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("body", Text),
        Index("tokenway_records_by_revision", "revision"),
    )
    op.create_table(
        "tokenway_usage",
        Column("seconds", Integer, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("user", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("cached_tokens", BigInteger, nullable=False),
        Column("completion_tokens", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tokenway_spending",
        Column("spender", Text, primary_key=True),
        Column("period", Text, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("tokens", Double, nullable=False),
        Column("revision", BigInteger, nullable=False),
        Index("tokenway_spending_by_revision", "revision"),
    )
    op.create_table(
        "tokenway_processes",
        Column("id", Text, primary_key=True),
        Column("batch", BigInteger, nullable=False),
        Column("seen_at", BigInteger, nullable=False),
        Column("running", Text, nullable=False),
    )
    rows = [{"name": name, "revision": 0, "secret": secrets.token_hex(32)} for name in ("records", "usage")]
    op.bulk_insert(counters, rows)
