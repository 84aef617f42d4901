"""Runs an engine for as long as standard input is open, which ends however the gateway does, even by SIGKILL.

Its arguments are the seconds of grace after SIGTERM, the engine's folder, and the command. It must lead a process
group. A byte on standard input stops the engine too: `k` with no grace. It exits with the engine's status, as a shell
would. Every load waits for it to start, so it imports next to nothing.
"""

import os
import signal
import sys
import threading
import time

KILL, STOP = b"k", b"s"
SIGNALLED = 128  # plus the number of the signal that ended the engine


def await_order(engine: int, grace: float, orphaned: threading.Event) -> None:
    order = os.read(0, 1)
    if not order:
        orphaned.set()
    if grace and order != KILL:
        os.kill(engine, signal.SIGTERM)
        time.sleep(grace)
    os.kill(engine, signal.SIGKILL)


def main() -> None:
    grace, folder, *command = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: None)  # systemd sends it to all, while the gateway still has answers
    no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    engine = os.posix_spawnp(command[0], command, os.environ, file_actions=[no_input])
    orphaned = threading.Event()
    threading.Thread(target=await_order, args=(engine, float(grace), orphaned), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(engine, 0)[1])
    if orphaned.is_set():  # no supervisor is left to tidy up
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit(status if status >= 0 else SIGNALLED - status)


if __name__ == "__main__":
    main()
