"""Chooses a replica: by tier, then by the prompt's prefix, then by load."""

import random
from collections.abc import Sequence
from math import log

from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.settings import RoutingSettings

_MASK = 2**64 - 1


def candidates(replicas: Sequence[Replica], needs: Needs, settings: RoutingSettings) -> list[Replica]:
    """The replicas that a piece of work may run on now, full or not."""
    able = [replica for replica in replicas if replica.health.up and needs.met_by(replica)]
    preferred = [replica for replica in able if replica not in needs.avoided] or able
    return preferred if settings.spill_over else _first_tier(preferred)


def choose(replicas: Sequence[Replica], prefix_hash: int | None, settings: RoutingSettings) -> Replica | None:
    """Picks a replica that has a free slot. Gives None if all are full."""
    free = _first_tier([replica for replica in replicas if replica.running < replica.capacity])
    if len(free) <= 1:
        return free[0] if free else None
    if prefix_hash is not None:
        peers = [replica for replica in replicas if replica.settings.tier == free[0].settings.tier]
        home = _home(peers, prefix_hash)
        if home in free and not _has_more_than_its_share(home, peers, settings):
            return home
    return min(free, key=_load_then_chance)


def is_home(replica: Replica, replicas: Sequence[Replica], prefix_hash: int | None) -> bool:
    """Whether `replica` is the one most likely to have the prefix cached."""
    if prefix_hash is None:
        return len(replicas) == 1
    peers = [peer for peer in replicas if peer.settings.tier == replica.settings.tier and peer.health.up]
    return replica is _home([replica, *peers], prefix_hash)


def _home(replicas: Sequence[Replica], prefix_hash: int) -> Replica:
    """The replica that a prefix belongs to, by weighted rendezvous hashing.

    Every process agrees on it, and a replica that comes or goes moves only its own share of the prefixes.
    """

    def distance(replica: Replica) -> float:
        return -log(_uniform(prefix_hash ^ replica.routing_seed)) / replica.settings.weight

    return min(replicas, key=distance)


def _first_tier(replicas: list[Replica]) -> list[Replica]:
    """Those of `replicas` that are in the best tier among them."""
    if len(replicas) <= 1:
        return replicas
    tier = min(replica.settings.tier for replica in replicas)
    return [replica for replica in replicas if replica.settings.tier == tier]


def _has_more_than_its_share(replica: Replica, peers: Sequence[Replica], settings: RoutingSettings) -> bool:
    load = sum(peer.running for peer in peers) + 1  # with the work that is being placed
    share = load * replica.settings.weight / sum(peer.settings.weight for peer in peers)
    return replica.running >= share * settings.load_factor + settings.load_slack


def _load_then_chance(replica: Replica) -> tuple[float, float]:
    """Orders replicas by load. Ties fall at random, or every gateway would send its first request to the same one."""
    weight = replica.settings.weight
    return replica.running / weight, random.expovariate(weight)


def _uniform(bits: int) -> float:
    """Turns a hash into a number that is spread evenly over (0, 1], with the finaliser of SplitMix64."""
    bits &= _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return ((bits ^ bits >> 31) + 1) / 2**64
