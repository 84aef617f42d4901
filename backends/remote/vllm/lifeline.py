"""Runs a command until standard input closes, which it does however the gateway ends, even by SIGKILL.

It must lead a process group: the command's own children end with it.
"""

import os
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 15


def stop_at_end_of_input(child: subprocess.Popen[bytes]) -> None:
    sys.stdin.buffer.read()
    child.terminate()
    time.sleep(GRACE_SECONDS)
    child.kill()


def main() -> None:
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
        threading.Thread(target=stop_at_end_of_input, args=[child], daemon=True).start()
        child.wait()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
