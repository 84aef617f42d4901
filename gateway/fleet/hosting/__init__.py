"""The engines that run on the gateway's own machine: who has its memory, and when each is loaded."""

from tokenway.gateway.fleet.hosting.hosting import Hosting, Machine
from tokenway.gateway.fleet.hosting.memory import MemoryBudget, NoRoomError
from tokenway.gateway.fleet.hosting.residency import RemoteResidency, Residency, Resident
from tokenway.gateway.fleet.hosting.stamp import FilesChangedError, Stamp

__all__ = [
    "FilesChangedError",
    "Hosting",
    "Machine",
    "MemoryBudget",
    "NoRoomError",
    "RemoteResidency",
    "Residency",
    "Resident",
    "Stamp",
]
