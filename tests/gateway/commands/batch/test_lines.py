import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest
from msgspec import Struct

from tests.gateway.commands.batch.files import request, write
from tokenway.gateway.commands.batch import input_file, routing
from tokenway.gateway.commands.batch.lines import BadLine, Line, open_input
from tokenway.gateway.edge.api.compression import zstd
from tokenway.gateway.edge.api.routes import PostRoute
from tokenway.gateway.errors import ConfigError, InvalidRequestError


def read(path, model=None, endpoint=None):
    with open_input(path, model, endpoint) as opened:
        return list(opened)


@pytest.mark.parametrize(
    "save",
    [
        lambda a, b: f"\ufeff{a}\r\n{b}\r\n",
        lambda a, b: f"{a}\r{b}",
        lambda a, b: f"\n  {a} \t\n\n \n{b}\n\n",
        lambda a, b: f"\ufeff{a}\n\ufeff{b}\n",
        lambda a, b: "\n".join(json.dumps(json.loads(line), sort_keys=True, separators=",:") for line in (a, b)),
    ],
    ids=["windows", "old mac", "blank lines", "joined files", "written again"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    texts = [json.dumps(line, ensure_ascii=False) for line in (request("é"), {"prompt": "🦙\u2028b", "n": 2})]
    clean = read(write(tmp_path / "clean", texts))
    (tmp_path / "saved").write_bytes(save(*texts).encode())
    seen = [
        [(line.custom_id, line.path, line.digest, json.loads(line.body)) for line in each]
        for each in (clean, read(tmp_path / "saved"))
    ]
    assert seen[0] == seen[1]
    assert [line.custom_id for line in clean] == ["é", "line-2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"prompt": "a"', "not JSON (Expecting ',' delimiter at column 15)"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a", "seed": NaN}', "NaN or Infinity: write null"),
        (b'["a"]', "not a JSON object"),
        (b"[" * 100_000, "nests too deeply"),
        (b'{"text": "a"}', "no field that shows its route"),
        (b'{"body": "a"}', "body: must be a JSON object"),
        (b'{"method": "GET", "prompt": "a"}', "method: must be POST"),
        (b'{"url": "/v1/models", "body": {}}', "url: there is no route '/v1/models'. Choose from: /v1/chat"),
        (b'{"url": 1, "body": {}}', "url: must be a route"),
        (b'{"custom_id": [1], "prompt": "a"}', "custom_id: must be a string"),
        (b'{"custom_id": "\\ud83d", "prompt": "a"}', "custom_id: holds half of a surrogate pair"),
        (b'{"custom_id": 1, "prompt": "a"}', "custom_id: an earlier line has '1' too"),
        (b'{"model": 1, "prompt": "a"}', "model: must be a string"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_spoils_no_other(tmp_path, text, cause):
    (tmp_path / "in").write_bytes(b'{"custom_id": "1", "prompt": "a"}\n\n%b\n{"prompt": "b"}' % text)
    before, bad, after = read(tmp_path / "in")
    assert (type(before), type(bad), type(after)) == (Line, BadLine, Line)
    assert (bad.number, bad.custom_id) == (3, "line-2")
    assert cause in bad.cause


def test_a_line_past_the_limit_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE", 1000)
    write(tmp_path / "in", [{"prompt": "a" * size} for size in (986, 987, 5_000_000, 1)])
    tracemalloc.start()
    found = read(tmp_path / "in")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [getattr(line, "code", None) for line in found] == [None, "line_too_long", "line_too_long", None]
    assert found[-1].number == 4
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ("messages", "/v1/chat/completions"),
        ("messages max_tokens store metadata user", "/v1/chat/completions"),
        ("messages system max_tokens", "/v1/messages"),
        ("prompt max_tokens", "/v1/completions"),
        ("prompt candidates", "/v1/likelihoods"),
        ("messages candidates", "/v1/likelihoods"),
        ("model input", "/v1/embeddings"),
        ("input max_output_tokens", "/v1/responses"),
    ],
)
def test_a_bare_body_shows_its_route(fields, path):
    assert routing.inferred_route(set(fields.split())) == path


@pytest.mark.parametrize(
    "fields",
    [
        "messages system",
        "messages system seed max_tokens",
        "prompt messages",
        "prompt candidates temperature",
        "input messages",
    ],
)
def test_a_bare_body_is_refused_if_any_route_would_drop_a_field_that_another_reads(fields):
    with pytest.raises(InvalidRequestError, match="Write the line for one route"):
        routing.inferred_route(set(fields.split()))


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_a_packed_file_reads_the_same_and_one_that_is_cut_short_says_so(tmp_path, suffix, packer):
    plain = write(tmp_path / "in.jsonl", [request("é"), {"prompt": "b"}])
    (packed := tmp_path / f"in.jsonl.{suffix}").write_bytes(packer.compress(plain.read_bytes()))
    assert read(packed) == read(plain)
    packed.write_bytes(packed.read_bytes()[:-12])
    with pytest.raises(ConfigError, match="cannot be read"):
        read(packed)


def test_an_id_that_is_made_up_is_never_one_of_the_files_own(tmp_path):
    given = [request("a"), request("a"), request("line-2"), {"prompt": "a"}, request("line-4"), request("line-4_")]
    found = read(write(tmp_path / "in", given))
    assert [line.custom_id for line in found] == ["a", "line-2_", "line-2", "line-4__", "line-4", "line-4_"]


def test_a_new_route_is_found_by_the_fields_of_its_body(monkeypatch):
    class Body(Struct):
        prompt: str
        language: str

    shape = routing._shape(PostRoute("/v1/translations", Body, Body, None))
    monkeypatch.setattr(routing, "_SHAPES", [*routing._SHAPES, shape])
    assert routing.inferred_route({"prompt", "language", "user"}) == "/v1/translations"
    assert routing.inferred_route({"prompt"}) == "/v1/completions"


def test_a_url_comes_before_the_endpoint_and_that_before_the_fields(tmp_path):
    write(tmp_path / "in", [{"input": "a"}, {"url": "/embeddings", "body": {"input": "a"}}])
    assert [line.path for line in read(tmp_path / "in", endpoint="/v1/responses")] == [
        "/v1/responses",
        "/v1/embeddings",
    ]
