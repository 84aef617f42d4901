"""The bodies and replies of the routes for admins. Only the reply that makes a secret has it."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenway.gateway.access.access import RunningRequest
from tokenway.gateway.access.settings import KeyTerms, TeamSettings

Source = Literal["config", "database"]
Patch = dict[str, Any]  # the fields to change. Null takes one back to its default


class Rotation(Struct, forbid_unknown_fields=True):
    grace_seconds: Annotated[int, Meta(ge=0, le=90 * 86_400)] = 86_400  # for which the old secrets go on working


class SecretCard(Struct):
    created_at: int
    expires_at: int | None


class KeyCard(KeyTerms, frozen=True, kw_only=True):
    source: Source
    created_at: int | None = None
    secrets: tuple[SecretCard, ...] = ()
    key: str | UnsetType = UNSET


class TeamCard(TeamSettings, frozen=True, kw_only=True):
    source: Source


class KeyList(Struct, tag_field="object", tag="list"):
    data: list[KeyCard]


class TeamList(Struct, tag_field="object", tag="list"):
    data: list[TeamCard]


class RequestList(Struct, tag_field="object", tag="list"):
    data: list[RunningRequest]


class Deleted(Struct):
    name: str
    deleted: bool = True


class Cancelled(Struct):
    id: str
    cancelled: bool = True
