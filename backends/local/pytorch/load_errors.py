"""Finds the cause and the remedy when transformers cannot load a model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
)

from tokenway.backends.interface import SetupError
from tokenway.backends.local.engine import describe
from tokenway.backends.local.options import AS_EMBEDDINGS

_ELSEWHERE = "serve it with vllm or as a GGUF file"
_NO_SUCH_MODEL = "there is no such folder or Hub model, so check the name, or set HF_TOKEN if it is private"
_BY_TYPE: dict[type[BaseException], str] = {
    GatedRepoError: "it is gated, so ask for access on its Hub page and set HF_TOKEN",
    RepositoryNotFoundError: _NO_SUCH_MODEL,
    HFValidationError: _NO_SUCH_MODEL,
    LocalEntryNotFoundError: "it is not cached and the Hub is out of reach, so check the network and HF_HUB_OFFLINE",
    PermissionError: "a file or the cache is closed to this user, so check its permissions and HF_HOME",
    MemoryError: "it does not fit in memory, so try dtype bfloat16 or a GGUF file",
}
_BY_PHRASE = {
    "trust_remote_code": f"it brings code of its own, which tokenway does not run, so {_ELSEWHERE}",
    "does not recognize this architecture": f"its architecture is unknown, so upgrade transformers, or {_ELSEWHERE}",
    "Unrecognized configuration class": "transformers has no class that runs its architecture for this task",
    "No space left on device": "the disk is full, so make room or move HF_HOME",
    "allocate memory": _BY_TYPE[MemoryError],
    "SafetensorError": "a file of its weights is damaged or cut short, so download it again",
    "file named": "it has no weights that transformers reads, so name a model in safetensors, or a GGUF file",
    "ignore_mismatched_sizes": "its weights do not have the shapes that its config.json gives, so download it again",
}
_INSTALL = re.compile(r"""pip install (?:-U |--upgrade )?['"`]?([A-Za-z][\w-]*)|requires (accelerate)""", re.IGNORECASE)


def why_it_cannot_generate(config: PreTrainedConfig) -> str | None:
    """transformers would load many of these as a causal model all the same, with a head that was never trained."""
    name = (config.architectures or [config.model_type])[0]
    if config.is_encoder_decoder:
        return (
            f"it is an encoder-decoder model ({config.model_type}) and not a causal language model, so name one that is"
        )
    if name.endswith("ForSequenceClassification"):
        return (
            f"it is a classifier with {config.num_labels} labels ({name}), and only one with a single label can rerank"
        )
    if name.endswith(("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")):
        return f"it labels its input and does not generate ({name}), so name a causal language model"
    is_decoder = getattr(config, "is_decoder", False) or name.endswith(("ForCausalLM", "LMHeadModel"))
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return f"it is an encoder ({name}), which does not generate: for its vectors, {AS_EMBEDDINGS}"
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    if config.get_text_config() is not config:
        return f"its language model is wrapped in {name}, which this backend does not load, so {_ELSEWHERE}"
    return f"it is not a causal language model ({name}), so name one that is"


@contextmanager
def explaining(source: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, SetupError):
        raise
    except Exception as error:
        raise SetupError(f"cannot load {source}: {explain(error, source)}") from error


def explain(error: Exception, source: str) -> str:
    for kind, remedy in _BY_TYPE.items():
        if any(isinstance(cause, kind) for cause in _causes(error)):
            return remedy
    report = f"{type(error).__name__}: {error}"
    for phrase, remedy in _BY_PHRASE.items():
        if phrase in report:
            return remedy
    if named := _INSTALL.search(report):
        package = (named[1] or named[2]).lower()
        return f"it needs the package {package}, so run pip install --upgrade {package} ({describe(error)})"
    if isinstance(error, ImportError):
        return f"it needs a package that is missing or broken, so install that ({describe(error)})"
    if Path(source).is_dir() and not Path(source, "config.json").exists():
        return "it has no config.json, so name the folder of an encoder or a causal language model"
    return f"transformers failed on it, so check its files, or {_ELSEWHERE} ({describe(error)})"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
