"""Why an engine failed, as a value."""

from enum import Enum


class Cause(Enum):
    """Each value is what the operator is shown in the status, the log and the trace.

    An error's own message may hold an address, a path or a prompt, so it goes to the debug log alone.
    """

    CONNECTION_REFUSED = "connection refused: nothing listens at its address"
    UNKNOWN_HOST = "its host name cannot be looked up"
    UNREACHABLE = "its address cannot be reached"
    TLS_FAILED = "TLS failed: check whether its url should be http or https"
    UNTRUSTED_CERTIFICATE = "untrusted certificate: set the replica's ca_file"
    TIMED_OUT = "timed out"
    BROKE_OFF = "the engine broke off its reply"
    ENGINE_SILENT = "timed out: the engine went silent"
    STREAM_SILENT = "timed out: one stream went silent"
    OVERLOADED = "overloaded: the engine's queue is full, or the gateway has no socket left"
    CACHE_FULL = "its cache is full of running requests"
    PAUSED = "paused"  # by the gateway, so it is no failure
    WRONG_ANSWERS = "wrong answers: it fails the audit, so check its weights"
    ASLEEP = "the engine is asleep"
    PROCESS_ENDED = "its process has ended"
    FILES_CHANGED = "its files have changed, and the new ones are not being served yet"
    OUT_OF_MEMORY = "it ran out of memory while loading"

    # In these two, {status} stands for the error's `status`.
    KEY_REFUSED = "{status}: the engine refuses the gateway's key, so check the replica's api_key"
    ERROR_STATUS = "the engine answered {status}"

    UNKNOWN_MODEL = "no such model: check the replica's served_name"
    WRONG_ENGINE = "not the expected kind of engine: check the replica's url and backend"
    WRONG_VOCABULARY = "wrong vocabulary: the engine runs another model, or the tokenizer is not its own"
    LOGPROBS_NOT_RAW = "its logprobs are not raw: start vLLM with --logprobs-mode raw_logprobs"
    BAD_SETUP = "it cannot be used as it is set up: the log has the remedy"
