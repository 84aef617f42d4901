"""What a fleet needs in order to run engines here."""

from msgspec import Struct, field

from tokenway.backends import MemoryTerms
from tokenway.backends.supervision import RemoteSupervisor, Supervisor
from tokenway.gateway.fleet.bus import Bus
from tokenway.gateway.fleet.hosting.memory import MemoryBudget
from tokenway.gateway.fleet.hosting.residency import RemoteResidency, Residency


class Machine:
    """What all the models of one gateway share. Without a supervisor, embedded engines run in this process."""

    def __init__(
        self,
        budget: MemoryBudget | None = None,
        supervisor: Supervisor | RemoteSupervisor | None = None,
        residency: RemoteResidency | None = None,
        bus: Bus | None = None,
    ) -> None:
        self.bus = bus  # to the other gateways
        self.budget = budget or MemoryBudget()
        self.supervisor = supervisor
        self.residency = residency or Residency(self.budget)


class Hosting(Struct, kw_only=True):
    """How the engines of one model come and go."""

    machine: Machine = field(default_factory=Machine)
    unload_after: float | None = None  # with None they load at start, and stay
    scale_from_zero: bool = False  # its remote engines may all be absent until requests wait for one
    tokenizer: str = ""  # its source, which goes into each engine's key, as a process keeps its first vocabulary

    @property
    def on_demand(self) -> bool:
        return self.unload_after is not None

    @property
    def is_budget_binding(self) -> bool:
        return self.on_demand or self.machine.budget.is_stated

    def memory_terms(self) -> MemoryTerms:
        budget = self.machine.budget.by_device
        return MemoryTerms(budget=budget, is_binding=self.is_budget_binding, on_demand=self.on_demand)
