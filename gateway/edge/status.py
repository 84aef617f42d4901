"""`GET /status`: the models, replicas and keys as this process sees them. It holds no prompt, secret or address."""

import os
import socket
import time
from functools import cache
from importlib.metadata import version

from tokenway.gateway.core import ServedModel
from tokenway.gateway.edge.access import require_admin
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.listings import Lookup
from tokenway.gateway.edge.status_reply import Abilities, Format, ModelStatus, Process, StatusReply
from tokenway.gateway.edge.telemetry.key_use import KeyUse
from tokenway.gateway.fleet import Fleet

_version = cache(version)  # it searches the disk


async def show_status(lookup: Lookup) -> StatusReply:
    gateway = lookup.gateway
    require_admin(lookup.key, "the status")
    models = [_model(model.fleet, model) for model in gateway.catalog.models.values()]
    names = [key.name for key in gateway.config.keys] or [lookup.key.name]
    return StatusReply(
        now=int(time.time()),
        process=_process(gateway),
        last_reload=gateway.last_reload,
        models=[*models, *(_model(fleet, None) for fleet in gateway.metrics.closing_fleets)],
        keys=[gateway.key_use.get(name) or KeyUse(name) for name in names],
    )


def _process(gateway: Gateway) -> Process:
    return Process(
        host=socket.gethostname(),
        pid=os.getpid(),
        workers=gateway.workers,
        version=_version("tokenway"),
        started=gateway.catalog.created,
        shutting_down=gateway.draining,
    )


def _model(fleet: Fleet, served: ServedModel | None) -> ModelStatus:
    """Of a model that has been removed, only the fleet is left."""
    replicas = fleet.status()
    return ModelStatus(
        name=fleet.model,
        task=fleet.task,
        format=_format(served) if served else None,
        abilities=_abilities(served) if served else None,
        ready=fleet.ready and served is not None,
        removed=served is None,
        running=sum(replica.running for replica in replicas),
        queued=fleet.queued,
        queue_size=fleet.settings.queue.size,
        replicas=replicas,
    )


def _format(model: ServedModel) -> Format | None:
    if model.purpose.task != "generate" or not model.format.template:
        return None
    return Format(tool_calls=model.format.call_name, reasoning=model.format.reasoning_name)


def _abilities(model: ServedModel) -> Abilities | None:
    if not (known := model.fleet.capabilities):
        return None
    return Abilities(
        context_length=max(able.context_length for able in known),
        max_top_logprobs=max(able.max_top_logprobs for able in known),
        prompt_logprobs=any(able.prompt_logprobs for able in known),
        max_images=model.max_images,
        constraints=sorted({kind for able in known for kind in able.constraints}),
    )
