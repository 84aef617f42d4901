"""Compressed bodies, and paths as clients join them."""

import gzip
import json
import tracemalloc
import zlib

import pytest

from tokenway.gateway.edge.api.compression import MAX_FRAMES, decompress, zstd
from tokenway.gateway.edge.api.paths import PathNormalizer

CHAT = "/v1/chat/completions"
BODY = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}).encode()
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
LIMIT = 2**21  # the relay's


def post(relay, content, encoding):
    return relay.http.post(CHAT, content=content, headers={"content-encoding": encoding})


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_up_to_the_limit(relay, encoding):
    compress, plain = COMPRESSORS[encoding], post(relay, BODY, "identity").json()["choices"]
    for content in compress(BODY), compress(BODY[:9]) + compress(BODY[9:]), compress(BODY.ljust(LIMIT)):
        assert post(relay, content, encoding.upper()).json()["choices"] == plain
    assert post(relay, compress(BODY.ljust(LIMIT + 1)), encoding).status_code == 413


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_bomb_is_never_unpacked_in_full(encoding):
    bomb = COMPRESSORS[encoding](bytes(64 * 2**20)) * 16
    tracemalloc.start()
    try:
        assert len(decompress(bomb, encoding, LIMIT)) == LIMIT
        assert tracemalloc.get_traced_memory()[1] < 4 * LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_damaged_body_is_400(relay, encoding):
    compress = COMPRESSORS[encoding]
    for content in b"", BODY, compress(BODY)[:-3], compress(b"") * MAX_FRAMES + compress(BODY):
        reply = post(relay, content, encoding)
        assert (reply.status_code, reply.json()["error"]["message"].split(":")[0]) == (400, "content-encoding")


def test_an_unknown_encoding_is_415(relay):
    reply = post(relay, BODY, "br")
    assert (reply.status_code, reply.headers["accept-encoding"]) == (415, "gzip, deflate, zstd")


@pytest.mark.parametrize("path", [f"{CHAT}/", f"/{CHAT}", "/v1//chat//completions", "/chat/completions", f"/v1{CHAT}"])
def test_a_path_is_forgiven_its_slashes_and_its_prefix(relay, path):
    assert relay.http.post(relay.url + path, content=BODY).json()["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/models/", "/v1/models"),
        ("/models/org/name/", "/v1/models/org/name"),
        ("/v1/models//srv/model", "/v1/models//srv/model"),
        ("/v1/tokenize", "/tokenize"),
        ("/v1/", "/v1/"),
        ("/", "/"),
    ],
)
def test_other_paths_keep_their_meaning(path, meant):
    assert PathNormalizer(["/v1/models", "/v1/models/{model:path}", "/tokenize"])(path) == meant
