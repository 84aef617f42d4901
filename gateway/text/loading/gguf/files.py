"""From what the operator typed to a GGUF file on this machine."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tokenway.backends.gguf_header import parts_of
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.hub import TIMEOUT, hub_error

_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w./-]+)")
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X*[SML]))*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?)(?![A-Z0-9])"
)


def names_gguf(source: str) -> bool:
    path = Path(source).expanduser()
    return not path.is_dir() and (path.suffix.lower() == ".gguf" or bool(_ON_HUB.fullmatch(source)))


def find_gguf(source: str) -> Path | None:
    """The file, or the first part, that a path or `org/repo:QUANTIZATION` names. None if `source` is neither."""
    if not names_gguf(source):
        return None
    path = Path(source).expanduser()
    if not path.exists() and (on_hub := _ON_HUB.fullmatch(source)):
        path = _download(on_hub[1], on_hub[2])
    parts = [Path(part) for part in parts_of(str(path))]
    if missing := next((part for part in parts if not part.is_file()), None):
        remedy = f"put all {len(parts)} parts in one folder" if len(parts) > 1 else "check the path"
        raise ConfigError(f"{missing} does not exist: {remedy}")
    return parts[0]


def _download(repo: str, wanted: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    try:
        info = model_info(repo, timeout=TIMEOUT)  # unlike `list_repo_files`, it fails at once without a network
        chosen = _choose(repo, wanted, (file.rfilename for file in info.siblings or ()))
        first, *_ = [hf_hub_download(repo, part, revision=info.sha) for part in parts_of(chosen)]
        return Path(first)
    except ConfigError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        if cached := _find_in_cache(repo, wanted):
            return cached
        raise hub_error(f"{repo}:{wanted}", error) from None


def _find_in_cache(repo: str, wanted: str) -> Path | None:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE).glob(f"models--{repo.replace('/', '--')}/snapshots/*")
    for snapshot in sorted(snapshots, key=lambda folder: folder.stat().st_mtime, reverse=True):
        try:
            chosen = _choose(repo, wanted, (str(file.relative_to(snapshot)) for file in snapshot.rglob("*")))
        except ConfigError:
            continue
        if all((snapshot / part).is_file() for part in parts_of(chosen)):
            return snapshot / chosen
    return None


def _choose(repo: str, wanted: str, files: Iterable[str]) -> str:
    """`wanted` is a quantization, or a file's name where the repository has several models."""
    labels = {
        parts_of(file)[0]: (_QUANTIZATION.findall(file.upper()) or [file])[-1]
        for file in files
        if file.lower().endswith(".gguf") and "mmproj" not in PurePosixPath(file).name.lower()
    }
    if (named := parts_of(wanted)[0]) in labels:
        return named
    for label in wanted.upper(), f"UD-{wanted.upper()}":
        match sorted(file for file in labels if labels[file] == label):
            case [file]:
                return file
            case [first, *others]:
                raise ConfigError(f"{repo} has several {label} files: name one, {repo}:{first} or {', '.join(others)}")
    if not labels:
        raise ConfigError(f"{repo} has no GGUF files: leave out ':{wanted}', or name a repository that has them")
    raise ConfigError(f"{repo} has no {wanted}: choose one of {', '.join(sorted(set(labels.values())))}")
