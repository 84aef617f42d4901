"""An adapter's hold on the process that runs its engine."""

import asyncio
from contextlib import aclosing

from msgspec import Struct, field

from tokenway.backends.supervision.supervisor import Ended, Program, RemoteSupervisor, Started, Supervisor
from tokenway.backends.tasks import cancel_and_wait, first_of


class Launcher(Struct, frozen=True, kw_only=True):
    """Where one replica has its process run."""

    supervisor: Supervisor | RemoteSupervisor = field(default_factory=Supervisor)
    key: str = ""  # the same in every worker, and another for other weights or options
    label: str  # for the log


class EngineProcess:
    """Starts one replica's process, or joins the one that another worker has started."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._started: asyncio.Future[Started] | None = None
        self._following: asyncio.Task[Ended] | None = None
        self._steps_of_all = 0

    @property
    def is_running(self) -> bool:
        return self._following is not None and not self._following.done()

    async def start(self, program: Program) -> Started:
        """Runs the program, unless the process is running already. Raises OSError."""
        if not self.is_running:
            self._steps_of_all = 0
            self._started = asyncio.Future()
            self._following = asyncio.create_task(self._follow(program, self._started))
        assert self._started and self._following
        await first_of(self._started, self._following)
        if not self._started.done():
            await self._following  # raises the cause
        return self._started.result()

    async def has_served(self) -> bool:
        """Whether the process is running, perhaps for another worker, and has answered a request."""
        return await self._launcher.supervisor.add_steps(self._launcher.key, 0) > 0

    async def exchange_steps(self, own: int) -> int:
        """Tells how many steps this worker has had since it last told, and gives those that the others have had."""
        before = self._steps_of_all
        self._steps_of_all = await self._launcher.supervisor.add_steps(self._launcher.key, own)
        return max(0, self._steps_of_all - before - own)

    async def ending(self) -> Ended:
        """Waits for the end of a process that is known to be dying."""
        assert self._following
        return await asyncio.shield(self._following)

    async def kill(self) -> None:
        """Ends the process at once, for every worker."""
        if self.is_running and self._started and self._started.done():
            await self._launcher.supervisor.kill(self._launcher.key, self._started.result().pid)
        await self.release()

    async def release(self) -> None:
        """Lets go of the process, which stops unless another worker uses it."""
        following, self._following = self._following, None
        if following:
            await cancel_and_wait(following)

    async def _follow(self, program: Program, started: asyncio.Future[Started]) -> Ended:
        launcher = self._launcher
        async with aclosing(launcher.supervisor.run(launcher.key, launcher.label, program)) as news:
            while isinstance(event := await anext(news), Started):
                started.set_result(event)
            return event


class Supervised:
    """A backend whose engine is a child process. The fleet may kill that, and `connect` then starts another."""

    engine_process: EngineProcess
