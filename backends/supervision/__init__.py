"""Engines as child processes: starting them, sharing them between workers, and ending them."""

from tokenway.backends.supervision.engine_process import EngineProcess, Launcher, Supervised
from tokenway.backends.supervision.supervisor import Program, RemoteSupervisor, Started, Supervisor

__all__ = ["EngineProcess", "Launcher", "Program", "RemoteSupervisor", "Started", "Supervised", "Supervisor"]
