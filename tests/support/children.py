"""The engines' processes of a running gateway, and requests that show what they answer."""

import json
from contextlib import suppress

import psutil

from tests.support.gateway import wait_for

CHAT = "/v1/chat/completions"
STORY = {"messages": [{"role": "user", "content": "Tell me a long story."}], "temperature": 0, "max_tokens": 24}


def engines_of(running):
    """The processes that hold weights, without their lifelines."""
    found = []
    for process in psutil.Process(running.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "child.host" in command and "lifeline" not in command:
                found.append(process)
    return found


def wait_until_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(is_gone, processes)), "the processes to end", 30)


def says(http, model="m", **fields):
    reply = http.post(CHAT, json={"model": model, **STORY, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def streamed(http, disturb=lambda: None, model="m", **fields):
    """A stream's text. `disturb` is called after its third piece."""
    pieces = []
    with http.stream("POST", CHAT, json={"model": model, **STORY, "stream": True, **fields}) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                pieces.append(chunk["choices"][0]["delta"].get("content") or "")
                if len(pieces) == 3:
                    disturb()
    assert reply.status_code == 200
    return "".join(pieces)


def metric(running, name):
    """The sum of the series whose line begins so."""
    lines = running.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tokenway_{name}"))


def states(running):
    models = running.http.get("/status").json()["models"]
    return {model["name"]: [replica["state"] for replica in model["replicas"]] for model in models}
