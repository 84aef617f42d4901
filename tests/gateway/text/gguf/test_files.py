import json
import os
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.gguf import find_gguf

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *["README.md", "m.Q4_K.gguf", "m.q4_k_m.GGUF", "m-IQ4_XS.gguf", "m-UD-Q2_K_XL.gguf", "m-BF16.gguf"],
    *["mmproj-F16.gguf", "small-Q6_K.gguf", "large-Q6_K.gguf", *PARTS],
]
FIND_EACH = """
import sys
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.gguf import find_gguf
for source in sys.argv[1:]:
    try:
        print(find_gguf(source))
    except ConfigError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """One repository, org/m, in which each file holds its own name."""

    def do_HEAD(self):
        name = self.path.removeprefix(f"/org/m/resolve/{'c' * 40}/")
        listing = self.path.partition("?")[0] == "/api/models/org/m"
        info = {"id": "org/m", "sha": "c" * 40, "siblings": [{"rfilename": file} for file in FILES]}
        body = (json.dumps(info) if listing else name).encode()
        if listing or name in FILES:
            self.send_response(200)
            self.send_header("etag", sha1(body).hexdigest())
            self.send_header("x-repo-commit", "c" * 40)
        else:
            self.send_response(404)
            self.send_header("x-error-code", "RepoNotFound")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def find_each(hub, tmp_path):
    """The Hub's client reads its settings on import, so it gets a process of its own."""

    def find(*sources, **settings):
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = {"PATH": os.environ["PATH"], "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), **settings}
        command = [sys.executable, "-c", FIND_EACH, *sources]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    return find


def test_a_quantization_is_matched_exactly(find_each):
    wanted = {"Q4_K": "m.Q4_K.gguf", "Q4_K_M": "m.q4_k_m.GGUF", "iq4_xs": "m-IQ4_XS.gguf"}
    wanted |= {"Q2_K_XL": "m-UD-Q2_K_XL.gguf", "small-Q6_K.gguf": "small-Q6_K.gguf"}
    found = find_each(*(f"org/m:{quantization}" for quantization in wanted))
    assert [Path(path).read_text() for path in found] == list(wanted.values())


def test_what_the_hub_lacks_is_refused_with_what_it_has(find_each):
    unknown, several, no_repository = find_each("org/m:F16", "org/m:Q6_K", "org/other:Q4_K")
    assert unknown == "org/m has no F16: choose one of BF16, IQ4_XS, Q4_K, Q4_K_M, Q6_K, Q8_0, UD-Q2_K_XL"
    assert "org/m:large-Q6_K.gguf or small-Q6_K.gguf" in several
    assert "check the name" in no_repository


def test_all_parts_are_downloaded_and_then_found_without_the_hub(find_each, hub):
    [first] = find_each("org/m:Q8_0")
    assert [part.read_text() for part in sorted(Path(first).parent.iterdir())] == PARTS
    hub.shutdown()
    hub.server_close()
    assert find_each("org/m:Q8_0") == [first]
    cached, absent = find_each("org/m:Q8_0", "org/m:Q4_K", HF_HUB_OFFLINE="1")
    assert cached == first
    assert "network" in absent


def test_a_folder_or_a_plain_hub_id_is_not_a_gguf(tmp_path):
    (tmp_path / "folder.gguf").mkdir()
    assert [find_gguf(source) for source in ("org/m", "org/m-GGUF", "gpt2", f"{tmp_path}/folder.gguf")] == [None] * 4


def test_a_local_file_is_found_whatever_the_case_of_its_suffix(tmp_path):
    path = tmp_path / "My model.GGUF"
    with pytest.raises(ConfigError, match="does not exist: check the path"):
        find_gguf(str(path))
    path.touch()
    assert find_gguf(str(path)) == path


def test_any_part_of_a_split_file_gives_the_first_once_all_are_there(tmp_path):
    first, second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3))
    first.touch()
    second.touch()
    with pytest.raises(ConfigError, match=f"{third.name} does not exist"):
        find_gguf(str(first))
    third.touch()
    assert find_gguf(str(second)) == first
