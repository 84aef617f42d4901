"""Several serving processes on one port, kept running."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType

from tokenway.gateway.edge.sockets import bind
from tokenway.gateway.edge.telemetry.logs import log

Work = Callable[[socket.socket, Callable[[], bool]], int]  # it calls back once it serves; True for the last one up
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Workers:
    def __init__(self, count: int, host: str, port: int, work: Work, ended: Callable[[int], None]) -> None:
        """`ended` is told the pid of each worker that is gone."""
        self._count, self._address, self._work, self._ended = count, (host, port), work, ended
        self._context = multiprocessing.get_context("fork")
        self._started = self._context.Value("i", 0)
        self._running: dict[int, BaseProcess] = {}
        self._stopping = False

    def run(self) -> int:
        """Returns the exit status. A worker that cannot start stops them all; one that dies later is replaced."""
        for number in _SIGNALS:
            signal.signal(number, self._forward)
        for _ in range(self._count):
            self._spawn()
        status = 0
        while self._running:
            for sentinel in wait(list(self._running)):
                assert isinstance(sentinel, int)
                worker = self._running.pop(sentinel)
                worker.join()
                assert worker.pid
                self._ended(worker.pid)
                if self._stopping:
                    continue
                if self._started.value < self._count:
                    status = 1
                    self._forward(signal.SIGINT, None)
                else:
                    log.error("a worker ended with status %s, and is being replaced", worker.exitcode)
                    time.sleep(1)
                    self._spawn()
        return status

    def _spawn(self) -> None:
        if not self._stopping:
            worker = self._context.Process(target=self._be_worker)
            worker.start()
            self._running[worker.sentinel] = worker

    def _forward(self, number: int, _: FrameType | None) -> None:
        self._stopping |= number != signal.SIGHUP
        for worker in list(self._running.values()):
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    def _be_worker(self) -> None:
        os.setpgrp()  # a terminal's Ctrl-C then arrives once, from the parent
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        sys.exit(self._work(bind(*self._address, shared=True), self._count_in))

    def _count_in(self) -> bool:
        with self._started.get_lock():
            self._started.value += 1
            return bool(self._started.value == self._count)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGINT)
