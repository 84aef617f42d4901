"""Recorded usage in the shape of OpenAI's usage API, and what the caller's own key has left."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from tokenway.gateway.access import Identity
from tokenway.gateway.access.meter import DAY, HOUR, Budget, Kind, storable
from tokenway.gateway.access.reports import Dimension, UsageQuery, UsageSum
from tokenway.gateway.edge.api.listings import Lookup
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Priority

_DIMENSIONS: dict[str, Dimension] = {"project_id": "team", "api_key_id": "key", "user_id": "user", "model": "model"}
_BUCKETS = {"1h": (HOUR, 24, 168), "1d": (DAY, 7, 31)}  # the seconds, and how many a page has by default and at most

_Time = Annotated[int, Meta(ge=0, le=2**36)]
_Names = Annotated[list[str], Meta(max_length=100)]


class UsageParameters(Struct, kw_only=True):
    start_time: _Time
    end_time: _Time | None = None
    bucket_width: Literal["1h", "1d"] = "1d"
    limit: Annotated[int, Meta(ge=1)] | None = None
    page: _Time | None = None
    group_by: list[Literal["project_id", "api_key_id", "user_id", "model"]] = []
    project_ids: _Names = []
    api_key_ids: _Names = []
    user_ids: _Names = []
    models: _Names = []


class _Result(Struct, tag_field="object", gc=False):
    project_id: str | None  # the team
    api_key_id: str | None
    user_id: str | None
    model: str | None
    num_model_requests: int
    input_tokens: int


class EmbeddingsResult(_Result, tag="organization.usage.embeddings.result"):
    """Of embedding and reranking."""


class CompletionsResult(_Result, tag="organization.usage.completions.result"):
    """Of generating and scoring."""

    input_cached_tokens: int
    output_tokens: int


class Bucket(Struct, tag_field="object", tag="bucket"):
    start_time: int
    end_time: int
    results: list[CompletionsResult | EmbeddingsResult]


class UsagePage(Struct, tag_field="object", tag="page"):
    data: list[Bucket]
    has_more: bool
    next_page: str | None


class OwnKey(Struct, kw_only=True):
    """The caller, as the gateway sees them."""

    name: str
    team: str | None
    user: str | None
    admin: bool
    priority: Priority
    expires_at: int | None
    budgets: list[Budget]
    has_usage: bool  # the server records it


async def show_own_key(lookup: Lookup) -> OwnKey:
    identity = lookup.identity
    meter = lookup.gateway.access.meter
    return OwnKey(
        name=identity.key.name,
        team=identity.team_name,
        user=identity.user,
        admin=identity.key.admin,
        priority=identity.priority,
        expires_at=None if identity.expiry == inf else int(identity.expiry),
        budgets=list(meter.budgets(identity)) if meter else [],
        has_usage=meter is not None,
    )


async def show_usage(kind: Kind, lookup: Lookup) -> Raw:
    """An admin sees all. Anyone else sees only their own, whatever they ask for."""
    database = lookup.database
    asked = _parameters(lookup.query)
    seconds, usual_limit, most = _BUCKETS[asked.bucket_width]
    if (asked.limit or 0) > most:
        raise bad_field("limit", f"with this `bucket_width` it is at most {most}")
    if asked.end_time is not None and asked.end_time <= asked.start_time:
        raise bad_field("end_time", "it must come after `start_time`")
    start = max(asked.start_time, asked.page or 0) // HOUR * HOUR
    last_end = -(-(asked.end_time or int(time.time()) + 1) // HOUR) * HOUR
    end = min(last_end, start - start % seconds + seconds * (asked.limit or usual_limit))

    query = UsageQuery(
        kind=kind,
        start=start if lookup.identity.key.admin else max(start, lookup.identity.since // HOUR * HOUR),
        end=end,
        bucket_seconds=seconds,
        group_by=[_DIMENSIONS[name] for name in dict.fromkeys(asked.group_by)],
        only=_filters(asked, lookup.identity),
    )
    sums = await database.report(query, lookup.identity.account)

    def encode() -> Raw:
        has_more = end < last_end
        page = UsagePage(_buckets(kind, sums, start, end, seconds), has_more, str(end) if has_more else None)
        return Raw(msgspec.json.encode(page))

    return await asyncio.to_thread(encode)


def _parameters(query: Sequence[tuple[str, str]]) -> UsageParameters:
    """A list comes as `name=a&name=b`, or as OpenAI's clients send it, `name[]=a&name[]=b`."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in query:
        values[name.removesuffix("[]")].append(value)
    if "start_time" not in values:
        raise bad_field("start_time", "this parameter is required")
    if values.get("batch", ["false"]) != ["false"] or "api_source" in values:
        raise bad_field("batch" if "batch" in values else "api_source", "usage is not kept by it", code="unsupported")
    fields = {name: given if name.endswith(("s", "_by")) else given[-1] for name, given in values.items()}
    try:
        return msgspec.convert(fields, UsageParameters, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        field = path.rstrip("`").partition("[")[0]
        choices = {"bucket_width": list(_BUCKETS), "group_by": list(_DIMENSIONS)}.get(field)
        raise bad_field(field, f"choose from {', '.join(choices)}" if choices else f"{cause:.200}") from None


def _filters(asked: UsageParameters, identity: Identity) -> dict[Dimension, Sequence[str]]:
    named: dict[Dimension, Sequence[str]] = {
        "team": asked.project_ids,
        "key": asked.api_key_ids,
        "user": asked.user_ids,
        "model": asked.models,
    }
    filters = {dimension: [storable(name) for name in names] for dimension, names in named.items() if names}
    if not identity.key.admin:
        own: dict[Dimension, str] = {"team": identity.team_name or "", "key": storable(identity.key.name)}
        if identity.user:
            own["user"] = storable(identity.user)
        for dimension, name in own.items():
            filters[dimension] = [name] if name in filters.get(dimension, [name]) else []
    return dict(filters)


def _buckets(kind: Kind, sums: Sequence[UsageSum], start: int, end: int, seconds: int) -> list[Bucket]:
    starts = range(start - start % seconds, end, seconds) if start < end else ()
    buckets = {at: Bucket(max(at, start), min(at + seconds, end), []) for at in starts}
    for each in sums:
        common = each.team or None, each.key, each.user or None, each.model, each.requests, each.prompt_tokens
        if kind == "completions":
            buckets[each.bucket].results.append(CompletionsResult(*common, each.cached_tokens, each.completion_tokens))
        else:
            buckets[each.bucket].results.append(EmbeddingsResult(*common))
    return list(buckets.values())
