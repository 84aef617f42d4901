"""The replicas of a model: discovery, health, routing, admission and failover."""

from tokenway.gateway.fleet.dry_run import check_replicas
from tokenway.gateway.fleet.pool import Pool
from tokenway.gateway.fleet.reporting import Observer, ReplicaStatus, Ticket
from tokenway.gateway.fleet.settings import FleetSettings, ReplicaSettings

__all__ = ["FleetSettings", "Observer", "Pool", "ReplicaSettings", "ReplicaStatus", "Ticket", "check_replicas"]
