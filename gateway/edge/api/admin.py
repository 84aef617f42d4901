"""The routes by which an admin changes keys and teams, and cancels requests."""

import logging
import time
from collections.abc import Callable, Container
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from tokenway.gateway.access import new_key
from tokenway.gateway.access.issued import IssuedKey
from tokenway.gateway.access.settings import IssuedTerms, KeyTerms, Limits, TeamSettings
from tokenway.gateway.edge.api.admin_replies import (
    Cancelled,
    Deleted,
    KeyCard,
    KeyList,
    Patch,
    RequestList,
    Rotation,
    SecretCard,
    TeamCard,
    TeamList,
)
from tokenway.gateway.edge.api.listings import Lookup
from tokenway.gateway.errors import ConflictError, InvalidRequestError, NotFoundError, bad_field

log = logging.getLogger("tokenway.admin")
log.setLevel(logging.INFO)  # a record of who changed what, whatever the level of the log

T = TypeVar("T")
LimitsT = TypeVar("LimitsT", bound=Limits)
Kind = Literal["key", "team"]
MOST_BODY_BYTES = 64 * 1024


async def list_keys(lookup: Lookup) -> KeyList:
    await _catch_up(lookup)
    keyring = lookup.gateway.access.keyring
    of_config = [KeyCard(**_terms(key), source="config") for key in keyring.keys.values()]
    return KeyList(of_config + [_card_of_issued(key) for _, key in sorted(keyring.issued.keys.items())])


async def issue_key(lookup: Lookup) -> KeyCard:
    terms = _checked(_decode(lookup, IssuedTerms), lookup)
    if terms.expiry <= time.time():
        raise bad_field("expires_at", "it has passed already")
    secret, sha256 = new_key()
    key = IssuedKey.new(terms, sha256)
    await _create(lookup, "key", terms.name, key)
    _log(lookup, f"issued the key {terms.name}", _decode(lookup, Patch))
    return replace(_card_of_issued(key), key=secret)


async def change_key(lookup: Lookup) -> KeyCard:
    patch = _decode(lookup, Patch)
    key = await _change(lookup, "key", IssuedKey, lambda key: replace(key, terms=_patched(key.terms, patch, lookup)))
    _log(lookup, f"changed the key {key.terms.name}", patch)
    return _card_of_issued(key)


async def rotate_key(lookup: Lookup) -> KeyCard:
    rotation = _decode(lookup, Rotation)
    secret, sha256 = new_key()
    key = await _change(lookup, "key", IssuedKey, lambda key: key.rotated(sha256, rotation.grace_seconds))
    _log(lookup, f"rotated the key {key.terms.name}", asdict(rotation))
    return replace(_card_of_issued(key), key=secret)


async def revoke_key(lookup: Lookup) -> Deleted:
    return await _delete(lookup, "key", IssuedKey, "revoked")


async def list_teams(lookup: Lookup) -> TeamList:
    await _catch_up(lookup)
    keyring = lookup.gateway.access.keyring
    cards = {name: TeamCard(**asdict(team), source="database") for name, team in keyring.issued.teams.items()}
    cards |= {name: TeamCard(**asdict(team), source="config") for name, team in keyring.teams.items()}
    return TeamList([cards[name] for name in sorted(cards)])


async def add_team(lookup: Lookup) -> TeamCard:
    team = _checked(_decode(lookup, TeamSettings), lookup)
    await _create(lookup, "team", team.name, team)
    _log(lookup, f"added the team {team.name}", _decode(lookup, Patch))
    return TeamCard(**asdict(team), source="database")


async def change_team(lookup: Lookup) -> TeamCard:
    patch = _decode(lookup, Patch)
    team = await _change(lookup, "team", TeamSettings, lambda team: _patched(team, patch, lookup))
    _log(lookup, f"changed the team {team.name}", patch)
    return TeamCard(**asdict(team), source="database")


async def remove_team(lookup: Lookup) -> Deleted:
    """Its members would be left without its limits, so it must have none."""
    name = lookup.parameters["name"]
    await _catch_up(lookup)
    keyring = lookup.gateway.access.keyring
    if name not in keyring.teams and (member := keyring.member_of(name)):
        raise ConflictError(f"name: {member} still names this team", param="name", code="team_in_use")
    return await _delete(lookup, "team", TeamSettings, "removed")


async def list_requests(lookup: Lookup) -> RequestList:
    gateway = lookup.gateway
    elsewhere = await gateway.database.running_elsewhere() if gateway.database else []
    return RequestList(sorted(elsewhere + gateway.access.running(), key=lambda request: request.started_at))


async def cancel_request(lookup: Lookup) -> Cancelled:
    running_id = lookup.parameters["id"]
    if not lookup.gateway.access.cancel(running_id):
        if running_id not in {request.id for request in (await list_requests(lookup)).data}:
            raise NotFoundError(f"id: no request {running_id!r:.200} is running", param="id", code="not_found")
        await lookup.database.change("cancel", running_id, bool, lambda _: True)
    _log(lookup, f"cancelled the request {running_id}")
    return Cancelled(running_id)


async def _catch_up(lookup: Lookup) -> None:
    if lookup.gateway.database:
        await lookup.gateway.database.catch_up()


async def _create(lookup: Lookup, kind: Kind, name: str, record: T) -> None:
    def create(old: T | None) -> T:
        if old or name in _of_config(lookup, kind):
            raise ConflictError(f"name: there is a {kind} named {name} already", param="name", code="name_taken")
        return record

    await lookup.database.change(kind, name, type(record), create)


async def _change(lookup: Lookup, kind: Kind, shape: type[T], change: Callable[[T], T]) -> T:
    """Changes the record that the path names, and returns the new one."""
    name = _changeable_name(lookup, kind)
    changed: list[T] = []

    def change_existing(old: T | None) -> T:
        changed.append(change(_existing(old, kind, name)))
        return changed[0]

    await lookup.database.change(kind, name, shape, change_existing)
    return changed[0]


async def _delete(lookup: Lookup, kind: Kind, shape: type[T], verb: str) -> Deleted:
    name = _changeable_name(lookup, kind)

    def delete(old: T | None) -> None:
        _existing(old, kind, name)

    await lookup.database.change(kind, name, shape, delete)
    _log(lookup, f"{verb} the {kind} {name}")
    return Deleted(name)


def _changeable_name(lookup: Lookup, kind: Kind) -> str:
    """One that the config has since overruled can still be changed: it would count again if the config let go."""
    name = lookup.parameters["name"]
    issued = lookup.gateway.access.keyring.issued
    if name in _of_config(lookup, kind) and name not in (issued.keys if kind == "key" else issued.teams):
        raise ConflictError(f"name: this {kind} is in the config file, so change it there", code="read_only")
    if not name.isprintable():
        _existing(None, kind, name)
    return name


def _of_config(lookup: Lookup, kind: Kind) -> Container[str]:
    keyring = lookup.gateway.access.keyring
    return keyring.keys if kind == "key" else keyring.teams


def _existing(record: T | None, kind: Kind, name: str) -> T:
    if record is None:
        raise NotFoundError(f"name: there is no {kind} named {name!r:.200}", param="name", code="not_found")
    return record


def _decode(lookup: Lookup, shape: type[T]) -> T:
    if len(lookup.body) > MOST_BODY_BYTES:
        raise InvalidRequestError(f"the body is larger than {MOST_BODY_BYTES} bytes")
    try:
        return msgspec.json.decode(lookup.body or b"{}", type=shape)
    except (ValueError, RecursionError) as error:
        raise _invalid(error) from None


def _patched(old: LimitsT, patch: Patch, lookup: Lookup) -> LimitsT:
    if patch.get("name", old.name) != old.name:
        raise bad_field("name", "it cannot be changed, since usage is kept by it")
    known = asdict(old)
    fields = {name: value for name, value in (known | patch).items() if value is not None or name not in known}
    try:
        new = msgspec.convert(fields, type(old))
    except ValueError as error:
        raise _invalid(error) from None
    return _checked(new, lookup) if "models" in patch else new


def _invalid(error: Exception) -> InvalidRequestError:
    """msgspec ends its message with the field's path, as in " - at `$.name`"."""
    cause, _, path = str(error).partition(" - at `$.")
    field = path.rstrip("`")
    if "matching regex" in cause:
        cause = "give up to 128 letters, digits and `_.@-`, beginning with a letter or a digit"
    return bad_field(field, cause) if field else InvalidRequestError(f"the body is not valid: {cause:.200}")


def _checked(limits: LimitsT, lookup: Lookup) -> LimitsT:
    served = {name for model in lookup.gateway.config.models for name in model.names}
    if unknown := set(limits.models or ()) - served:
        raise bad_field("models", f"there is no model named {min(unknown)!r:.200}")
    return limits


def _terms(key: KeyTerms) -> dict[str, Any]:
    return {name: getattr(key, name) for name in KeyTerms.__struct_fields__}


def _card_of_issued(key: IssuedKey) -> KeyCard:
    now = time.time()
    secrets = tuple(SecretCard(each.created_at, each.expires_at) for each in key.secrets if each.expiry > now)
    return KeyCard(**_terms(key.terms), source="database", created_at=key.created_at, secrets=secrets)


def _log(lookup: Lookup, deed: str, fields: Patch | None = None) -> None:
    details = f": {msgspec.json.encode(fields).decode()}" if fields else ""
    log.info("the key %s %s%s", lookup.identity.key.name, deed, details)
