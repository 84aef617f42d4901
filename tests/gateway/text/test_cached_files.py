"""Start-up asks the Hub only when the cache cannot vouch for a model's files."""

import shutil

import huggingface_hub
import pytest

from tests.support.vision import VISION_MODEL
from tokenway.gateway.text.loading.folders import TEXT_FILES, load_model_text


@pytest.mark.parametrize("lost", [None, "trees", "generation_config.json"])
def test_the_hub_is_asked_only_if_the_cached_copy_may_be_incomplete(lost, tmp_path, monkeypatch):
    download = huggingface_hub.snapshot_download
    folder = download(VISION_MODEL, allow_patterns=TEXT_FILES, cache_dir=tmp_path)
    if lost == "trees":
        shutil.rmtree(next(tmp_path.glob("*/trees")))
    elif lost:
        next(tmp_path.glob(f"*/snapshots/*/{lost}")).unlink()
    asked = []

    def spy(repo, *, local_files_only=False, **options):
        if local_files_only:
            return download(repo, local_files_only=True, cache_dir=tmp_path, **options)
        asked.append(repo)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", spy)
    assert "default" in load_model_text(VISION_MODEL).templates
    assert asked == ([VISION_MODEL] if lost else [])
