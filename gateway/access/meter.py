"""Counts usage for the database, and holds keys and teams to their budgets."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct, field

from tokenway.gateway.access.identity import Identity
from tokenway.gateway.access.settings import Limits
from tokenway.gateway.errors import RateLimitError
from tokenway.gateway.schema import Usage

HOUR, DAY = 3600, 86_400
OTHER_USERS = "(other)"
MOST_USERS = 1000  # that one key may name in a day, in one process
MOST_UNWRITTEN = 100_000  # rows. From half of this on, users are no longer told apart
_LONGEST_NAME = 128

Kind = Literal["completions", "embeddings"]
Period = Literal["day", "month"]


class UsageRow(NamedTuple):
    """What usage is counted by. A name is empty where there is none."""

    start: int  # of the hour, in Unix seconds
    kind: str
    team: str
    key: str
    user: str
    model: str


class Totals(Struct):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add(self, usage: "Usage | Totals", requests: int) -> None:
        self.requests += requests
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.completion_tokens += usage.completion_tokens


class Purse(NamedTuple):
    """What one key or team spends in one day or month."""

    spender: str
    period: Period
    start: int


class Batch(Struct):
    """Usage that is written to the database together."""

    usage: defaultdict[UsageRow, Totals] = field(default_factory=lambda: defaultdict(Totals))
    spent: defaultdict[Purse, float] = field(default_factory=lambda: defaultdict(float))  # in weighted tokens


class Budget(Struct, frozen=True):
    """One budget of a key or of its team, and how much of it is gone."""

    of: Literal["key", "team"]
    period: Period
    tokens: int
    used: int
    resets_at: int


class Meter:
    """What this process has counted and not yet written, and what it last read of everyone's spending."""

    def __init__(self) -> None:
        self.weights: Mapping[str, float] = {}  # by model
        self.lost_requests = 0
        self.unwritten = Batch()
        self.being_written: Batch | None = None  # it is sent again, unchanged, until the database has it
        self._spent: dict[Purse, float] = {}
        self._running: defaultdict[str, float] = defaultdict(float)  # by spender: the prompts of running requests
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # by key, for today
        self._users_day = 0
        self._tidied_at = 0.0

    @property
    def count_unwritten(self) -> int:
        return len(self.unwritten.usage) + (len(self.being_written.usage) if self.being_written else 0)

    def reserve(self, identity: Identity, model: str, tokens: int) -> float:
        """Sets a prompt's tokens aside, and returns what to `refund`. Raises RateLimitError if a budget is spent."""
        weighted = tokens * self.weights.get(model, 1.0)
        if not (weighted and any(limits.has_budget for limits in identity.limits)):
            return 0.0
        spent = [budget for budget in self.budgets(identity) if budget.used >= budget.tokens]
        if spent:
            raise _refusal(max(spent, key=lambda budget: budget.resets_at), identity)
        for limits in identity.limits:
            self._running[limits.ledger_name] += weighted
        return weighted

    def refund(self, identity: Identity, weighted: float) -> None:
        for limits in identity.limits:
            self._running[limits.ledger_name] -= weighted

    def count(self, identity: Identity, kind: Kind, model: str, user: str | None, usage: Usage) -> None:
        """Counts a request that has ended, whatever its outcome. `user` is the client's word for it."""
        now = int(time.time())
        day = now - now % DAY
        key = storable(identity.key.name)
        user = storable(identity.user) if identity.user else self._bounded(key, user, day)
        row = UsageRow(now - now % HOUR, kind, identity.team_name or "", key, user, storable(model))
        if self.count_unwritten >= MOST_UNWRITTEN // 2 and row not in self.unwritten.usage:
            row = row._replace(user=OTHER_USERS if user else "")
        if self.count_unwritten < MOST_UNWRITTEN or row in self.unwritten.usage:
            self.unwritten.usage[row].add(usage, requests=1)
        else:
            self.lost_requests += 1
        weighted = (usage.prompt_tokens + usage.completion_tokens) * self.weights.get(model, 1.0)
        for limits in identity.limits:
            for purse in _purses(limits.ledger_name, day):
                self.unwritten.spent[purse] += weighted

    def budgets(self, identity: Identity) -> Iterator[Budget]:
        now = int(time.time())
        for limits in identity.limits:
            daily, monthly = _purses(limits.ledger_name, now - now % DAY)
            for purse, tokens in (daily, limits.tokens_per_day), (monthly, limits.tokens_per_month):
                if tokens:
                    of: Literal["key", "team"] = "key" if limits is identity.key else "team"
                    yield Budget(of, purse.period, tokens, round(self._used(purse, limits)), _end_of(purse))

    def next_batch(self) -> Batch | None:
        """What is to be written now."""
        if self.being_written is None and (self.unwritten.usage or self.unwritten.spent):
            self.being_written, self.unwritten = self.unwritten, Batch()
        return self.being_written

    def note_written(self, spent: Mapping[Purse, float]) -> None:
        """The database has the batch, if there was one, and these totals have changed."""
        self.being_written = None
        self._spent |= spent
        now = time.time()
        if now > self._tidied_at + HOUR:
            self._tidied_at = now
            self._spent = {purse: used for purse, used in self._spent.items() if _end_of(purse) > now}

    def _used(self, purse: Purse, limits: Limits) -> float:
        batches = filter(None, (self.unwritten, self.being_written))
        unwritten = sum(batch.spent.get(purse, 0.0) for batch in batches)
        return self._spent.get(purse, 0.0) + unwritten + self._running.get(limits.ledger_name, 0.0)

    def _bounded(self, key: str, user: str | None, day: int) -> str:
        """A client chooses these names, and each makes rows."""
        if not user:
            return ""
        if day != self._users_day:
            self._users_day = day
            self._users.clear()
        name = storable(user)
        if len(self._users[key]) < MOST_USERS:
            self._users[key].add(name)
        return name if name in self._users[key] else OTHER_USERS


def storable(name: str) -> str:
    """Cuts a name, and replaces what is not printable. PostgreSQL refuses a NUL, and with it the whole batch."""
    name = name[:_LONGEST_NAME]
    return name if name.isprintable() else "".join(each if each.isprintable() else "\ufffd" for each in name)


@lru_cache(maxsize=4096)
def _purses(spender: str, day: int) -> tuple[Purse, Purse]:
    month = int(datetime.fromtimestamp(day, UTC).replace(day=1).timestamp())
    spender = spender.replace("\0", "\ufffd")
    return Purse(spender, "day", day), Purse(spender, "month", month)


def _end_of(purse: Purse) -> int:
    if purse.period == "day":
        return purse.start + DAY
    return int((datetime.fromtimestamp(purse.start, UTC) + timedelta(days=31)).replace(day=1).timestamp())


def _refusal(budget: Budget, identity: Identity) -> RateLimitError:
    subject = (identity.team if identity.team and budget.of == "team" else identity.key).subject
    resets = f"{datetime.fromtimestamp(budget.resets_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
    message = f"{subject} has used its budget of {budget.tokens} tokens for this {budget.period}. It resets at {resets}"
    wait = budget.resets_at - time.time()
    return RateLimitError(message, code="insufficient_quota", retry_after=wait, retryable=False)
