"""In-memory engines that can be killed, hung and held at will."""

import asyncio
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from tokenway.backends import Backend, Capabilities, EngineError, EngineSpec, Score, Step, TokenRequest
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.fleet import (
    Fleet,
    FleetSettings,
    Lease,
    Observer,
    Placement,
    ReplicaSettings,
    SequenceOptions,
    TokenSequence,
    generate,
)
from tokenway.gateway.fleet.hosting import Hosting, Machine

CONTROL = 50_000


def continuation(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append((ids[-1] * 31 + len(ids)) % 50_000)
    return ids[len(ids) - count :]


def request(prompt=(1, 2, 3), max_tokens=8, **fields):
    return TokenRequest(prompt=list(prompt), max_tokens=max_tokens, **fields)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


class Vocabulary:
    size = CONTROL + 1
    control_ids = end_ids = frozenset({CONTROL})

    def encode_plain(self, text):
        return list(text.encode())


class Engine:
    def __init__(self):
        self.capabilities = Capabilities(context_length=1000, prompt_logprobs=True)
        self.in_process = False
        self.alive = True
        self.hung = False
        self.setup_error = None
        self.before_token = None  # async (engine, request, index)
        self.requests = []
        self.running = self.connects = self.closes = 0

    def can(self, **capabilities):
        self.capabilities = msgspec.structs.replace(self.capabilities, **capabilities)

    def die_at(self, index):
        async def die(engine, request, at):
            engine.alive = engine.alive and at != index

        self.before_token = die

    def hold(self):
        """Let no token out until the event is set."""
        gate = asyncio.Event()
        self.before_token = lambda *_: gate.wait()
        return gate

    async def respond(self):
        await asyncio.sleep(0)
        while self.hung and self.alive:
            await asyncio.sleep(0.01)
        if not self.alive:
            raise EngineError("connection to 10.1.2.3 refused")


class FakeBackend(Backend):
    def __init__(self, engine):
        self.engine = engine
        self.in_process = engine.in_process

    async def connect(self):
        self.engine.connects += 1
        if self.engine.setup_error:
            raise self.engine.setup_error
        await self.engine.respond()
        return self.engine.capabilities

    async def probe(self):
        await self.engine.respond()

    async def close(self):
        self.engine.closes += 1

    async def embed(self, inputs, headers):
        await self.engine.respond()
        return [[float(len(ids))] for ids in inputs]

    async def rerank(self, pairs, headers):
        await self.engine.respond()
        return [float(len(pair.ids)) for pair in pairs]

    async def generate(self, request):
        engine = self.engine
        engine.requests.append(request)
        engine.running += 1
        try:
            ids = continuation([*request.prompt, *request.generated], request.max_tokens)
            for index, token in enumerate([*ids, None]):
                if engine.before_token:
                    await engine.before_token(engine, request, index)
                await engine.respond()
                step = Step(finish="length") if token is None else Step([token], [Score(-token)])
                if index == 0:
                    step.cached_tokens = 2
                    if request.score_prompt_from:
                        step.prompt_scores = [Score(-1.0)] * (len(request.prompt) - request.score_prompt_from)
                yield step
                if token in request.stop_ids:
                    await engine.before_token(engine, request, index + 1)
                    await engine.respond()
                    yield Step(finish="stop")
                    return
        finally:
            engine.running -= 1


class Counts(Observer):
    def __init__(self):
        self.events = Counter()

    def routed(self, model, replica, prefix_hit):
        self.events["hit" if prefix_hit else "miss"] += 1

    def retried(self, model, replica):
        self.events["retried"] += 1

    def failed_over(self, model, replica):
        self.events["failed_over"] += 1

    def paused(self, model, reason):
        self.events[f"paused for {reason}"] += 1

    def ejected(self, model, replica):
        self.events["ejected"] += 1


def replicas(*names, **fields):
    return [ReplicaSettings(backend="fake", name=name, url=name, **fields) for name in names]


def in_order(*names, **fields):
    """Each in a tier of its own, so that a test knows which is asked first."""
    return [replica for tier, name in enumerate(names) for replica in replicas(name, tier=tier, **fields)]


def settings(**sections):
    """Audits are off unless a test asks for them, since most count an engine's requests."""
    health = {"audit_interval": 0} | sections.get("health", {})
    return msgspec.convert(sections | {"health": health}, FleetSettings)


class Lab:
    """Engines by URL or address, and pools over them."""

    def __init__(self):
        self.engines = defaultdict(Engine)
        self.observer = Counts()
        self.events = self.observer.events
        self.pools = []
        self.vocabulary = Vocabulary()
        self.bus = None

    def __getitem__(self, name):
        return self.engines[name]

    def create_backend(self, name, spec):
        return FakeBackend(self[spec.address or spec.url])

    async def pool(self, replicas, **sections):
        spec = EngineSpec(model="model", vocabulary=self.vocabulary)
        pool = Fleet("model", spec, self.observer, Hosting(machine=Machine(bus=self.bus)))
        self.pools.append(pool)
        await pool.configure(replicas, settings(**sections))
        return pool


def healthy(pool):
    return {status.name for status in pool.status() if status.state == "up"}


@dataclass
class Ticket:
    """How a test's sequences are made, and what became of the last."""

    account: str = "anonymous"
    priority: str = "normal"
    open_ended: bool = False
    restartable: bool = False
    affinity: int | None = None
    sequence: TokenSequence | None = None

    def new_sequence(self, pool, request):
        lease = Lease(pool, self.account, pool.router.outline(request, self.affinity), self.priority)
        options = SequenceOptions(open_ended=self.open_ended, restartable=self.restartable)
        self.sequence = TokenSequence(lease, request, Adjustments(), options)
        return self.sequence

    def __getattr__(self, name):
        placement = Placement.of([self.sequence.lease])
        return getattr(placement if name in Placement.__struct_fields__ else self.sequence, name)


def stream(pool, request, ticket=None):
    return generate((ticket or Ticket()).new_sequence(pool, request))


async def steps_of(pool, request, ticket=None):
    with pool.in_use():
        async with aclosing(stream(pool, request, ticket)) as steps:
            return [step async for step in steps]


async def answer(pool, request, ticket=None):
    return [token for step in await steps_of(pool, request, ticket) for token in step.ids]


async def begin(pool, request, ticket=None):
    """Start an answer, and return its task once it is running, queued or refused."""
    task = asyncio.create_task(answer(pool, request, ticket))
    await asyncio.sleep(0)
    return task
