"""Chooses a replica: by tier, then by the prompt's prefix, then by load."""

import random
from collections.abc import Sequence
from math import log

from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.settings import RoutingSettings

_MASK = 2**64 - 1


def candidates(replicas: Sequence[Replica], needs: Needs, settings: RoutingSettings) -> list[Replica]:
    """The replicas that a sequence may run on now, full or not."""
    able = [replica for replica in replicas if replica.health.up and needs.met_by(replica)]
    if needs.avoided:
        able = [replica for replica in able if replica not in needs.avoided] or able
    return able if settings.spill_over else _first_tier(able)


def choose(replicas: Sequence[Replica], prefix_hash: int | None, settings: RoutingSettings) -> Replica | None:
    """None if all are full."""
    free = _first_tier([replica for replica in replicas if replica.running < replica.capacity])
    if len(free) <= 1:
        return free[0] if free else None
    if prefix_hash is not None:
        peers = [replica for replica in replicas if replica.settings.tier == free[0].settings.tier]
        preferred = _home(peers, prefix_hash)
        if preferred in free and not _overloaded(preferred, peers, settings):
            return preferred
    # Ties fall at random, or every gateway would send its first request to the same replica.
    return min(free, key=lambda replica: (replica.running / replica.settings.weight, _draw(replica)))


def is_home(replica: Replica, replicas: Sequence[Replica], prefix_hash: int | None) -> bool:
    """Whether `replica` is the one most likely to have the prefix cached."""
    if prefix_hash is None:
        return len(replicas) == 1
    peers = [peer for peer in replicas if peer.settings.tier == replica.settings.tier and peer.health.up]
    return replica is _home([replica, *peers], prefix_hash)


def _home(replicas: Sequence[Replica], prefix_hash: int) -> Replica:
    """Weighted rendezvous hashing: every process agrees, and a replica that comes or goes moves only its own share."""
    return min(replicas, key=lambda replica: -log(_uniform(prefix_hash ^ replica.seed)) / replica.settings.weight)


def _first_tier(replicas: list[Replica]) -> list[Replica]:
    if len(replicas) < 2:
        return replicas
    tier = min(replica.settings.tier for replica in replicas)
    return [replica for replica in replicas if replica.settings.tier == tier]


def _overloaded(replica: Replica, peers: Sequence[Replica], settings: RoutingSettings) -> bool:
    load = sum(peer.running for peer in peers) + 1
    share = load * replica.settings.weight / sum(peer.settings.weight for peer in peers)
    return replica.running >= share * settings.load_factor + settings.load_slack


def _draw(replica: Replica) -> float:
    return random.expovariate(replica.settings.weight)


def _uniform(bits: int) -> float:
    """The finaliser of SplitMix64, scaled to (0, 1]."""
    bits &= _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return ((bits ^ bits >> 31) + 1) / 2**64
