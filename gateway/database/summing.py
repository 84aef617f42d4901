"""Sums recorded usage for a report."""

from typing import get_args

from sqlalchemy import BigInteger, Connection, cast, func, literal_column, null, select

from tokenway.gateway.access.meter import DAY, HOUR, Totals
from tokenway.gateway.access.reports import Dimension, UsageQuery, UsageSum
from tokenway.gateway.database.tables import usage
from tokenway.gateway.errors import bad_field

MOST_SUMS = 200_000


def sum_usage(connection: Connection, query: UsageQuery) -> list[UsageSum]:
    """In the order of the buckets. Raises InvalidRequestError if there are too many."""
    sums: list[UsageSum] = []
    for seconds, start, end in _stretches(query):
        groups = [usage.c[name] for name in query.group_by]
        bucket = usage.c.start - usage.c.start % literal_column(str(query.bucket_seconds))
        named = [usage.c[name] if name in query.group_by else null() for name in get_args(Dimension)]
        totals = [cast(func.sum(usage.c[name]), BigInteger) for name in Totals.__struct_fields__]
        statement = (
            select(bucket, *named, *totals)
            .where(usage.c.seconds == seconds, usage.c.start >= start, usage.c.start < end, usage.c.kind == query.kind)
            .where(*(usage.c[name].in_(values) for name, values in query.only.items()))
            .group_by(bucket, *groups)
            .order_by(bucket, *groups)
            .limit(MOST_SUMS + 1)
        )
        sums += map(UsageSum._make, connection.execute(statement))
        if len(sums) > MOST_SUMS:
            raise bad_field("limit", f"the report has over {MOST_SUMS} rows: ask for fewer buckets, or group by less")
    return sums


def _stretches(query: UsageQuery) -> list[tuple[int, int, int]]:
    """The rows to read, as their seconds, start and end: whole days where those will do, and hours around them."""
    first_day = query.start + -query.start % DAY
    last_day = query.end - query.end % DAY
    if query.bucket_seconds == HOUR or first_day > last_day:
        return [(HOUR, query.start, query.end)]
    stretches = [(HOUR, query.start, first_day), (DAY, first_day, last_day), (HOUR, last_day, query.end)]
    return [(seconds, start, end) for seconds, start, end in stretches if start < end]
