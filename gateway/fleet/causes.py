"""An engine's error in fixed words. Its own text may hold an address, a path or a prompt."""

import errno
import re

from tokenway.backends import EngineError, SetupError
from tokenway.backends.overload import is_overload
from tokenway.gateway.fleet.watchdog import StallError

_REFUSED = "connection refused: nothing listens at its address"
_TIMED_OUT = "timed out"
_ANSWERED = r"(?:the engine|/\S*) answered"

# Each is matched at the start of the message, where the words are the adapter's and not the engine's.
_CAUSES = {
    rf"{_ANSWERED} (401|403)": r"\1: the engine refuses the gateway's key, so check the replica's api_key",
    rf"{_ANSWERED} 404: .*\bmodel\b|the engine has no model named": "no such model: check the replica's served_name",
    rf"{_ANSWERED} 404|/\S* gave an unexpected reply|the engine gives no max_model_len|the reply is not HTTP": (
        "not the expected kind of engine: check the replica's url and backend"
    ),
    rf"{_ANSWERED} (\d\d\d)": r"the engine answered \1",
    r"the engine's vocabulary": "wrong vocabulary: the engine runs another model, or the tokenizer is not its own",
    r"the engine's certificate": "untrusted certificate: set the replica's ca_file",
    r"the engine's logprobs are not raw": "its logprobs are not raw: start vLLM with --logprobs-mode raw_logprobs",
    r"the engine is asleep": "the engine is asleep",
    rf"cannot connect .*\[Errno {errno.ECONNREFUSED}\]": _REFUSED,
    r"cannot connect .*\[Errno -\d+\]": "its host name cannot be looked up",
    r"cannot connect .*\[SSL": "TLS failed: check whether its url should be http or https",
    r"cannot connect .*no answer in|the engine did not answer in": _TIMED_OUT,
    r"cannot connect ": "its address cannot be reached",
    r"the engine closed the connection|the stream ended": "the engine broke off its reply",
}


def cause_of(error: Exception) -> str:
    if isinstance(error, StallError):
        return f"{_TIMED_OUT}: {error}"
    if isinstance(error, TimeoutError):
        return _TIMED_OUT
    if isinstance(error, ConnectionRefusedError):
        return _REFUSED
    if is_overload(error):
        return "overloaded: the engine's queue is full, or the gateway has no socket left"
    if isinstance(error, EngineError):
        for pattern, words in _CAUSES.items():
            if found := re.match(pattern, str(error)):
                return found.expand(words)
    if isinstance(error, SetupError):
        return "it cannot be used as it is set up: the log has the remedy"
    return f"{type(error).__name__}: the debug log has its text"
