"""The command before a running gateway, where a run costs next to nothing."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.gateway.commands.batch.files import request, results, statuses, write
from tests.support.engines import free_port
from tests.support.gateway import TOKENWAY, model_on, write_config
from tokenway.gateway.commands.batch.output import Output, open_output
from tokenway.gateway.commands.main import main
from tokenway.gateway.errors import ConfigError

ABC = [request(name) for name in "abc"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(relay, fake_engine, tmp_path, out):
    """Gives the exit status, and the number of requests that reached the engine."""

    def asked():
        return httpx.get(f"{fake_engine.url}/stats", trust_env=False).json()["requests"]

    def batch(lines, *args):
        source, before = lines if isinstance(lines, Path) else write(tmp_path / "in.jsonl", lines), asked()
        return main(["batch", "--url", relay.url, *args, str(source), str(out)]), asked() - before

    return batch


def test_an_output_of_version_1_is_resumed(batch, out, tmp_path):
    """These two files are frozen. A new format gets a new pair."""
    source = shutil.copy(Path(__file__).with_name("version_1_input.jsonl"), tmp_path / "in.jsonl")
    shutil.copy(Path(__file__).with_name("version_1_output.jsonl"), out)
    before = results(out)
    with source.open("a") as file:
        print(json.dumps(request("new")), file=file)
    assert batch(source, "m") == (1, 1)
    after = results(out)
    assert before.pop("embedding")["id"] != after.pop("embedding")["id"]
    assert after.pop("new")["response"]["status_code"] == 200
    assert (after, len(after)) == (before, 4)


def test_lines_may_be_added_and_moved_and_mended(batch, out):
    assert batch([ABC[0], request("b", max_tokens="many"), '{"custom_id": "c", ', ABC[0]]) == (1, 1)
    assert statuses(out) == {"a": 200, "b": 400, "line-3": "invalid_json_line", "line-4": "duplicate_custom_id"}
    first = results(out)["a"]
    out.chmod(0o600)
    assert batch([request("d"), *reversed(ABC)]) == (0, 3)
    assert (statuses(out), results(out)["a"]) == (dict.fromkeys("abcd", 200), first)
    assert (out.stat().st_mode & 0o777, len(list(out.parent.iterdir()))) == (0o600, 2)


def test_an_output_that_is_cut_at_any_byte_keeps_its_whole_lines(batch, out):
    batch([request("a"), request("🦙")])
    whole = out.read_bytes()
    first = whole.index(b"\n") + 1
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        with open_output(out) as output:
            output.prepare()
        kept = whole if size >= len(whole) - 1 else whole[:first] if size >= first - 1 else b""
        assert (out.read_bytes(), len(output.answered)) == (kept, kept.count(b"\n"))


@pytest.mark.parametrize(
    ("change", "asked"),
    [
        (lambda saved: saved[:-20], 2),
        (lambda saved: saved + bytes(100), 1),
        (lambda saved: b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n\r\n").strip(), 1),
    ],
    ids=["torn", "power cut", "saved by an editor"],
)
def test_an_output_is_resumed_as_it_was_left(batch, out, change, asked):
    batch(ABC[:2])
    out.write_bytes(change(out.read_bytes()))
    assert batch(ABC) == (0, asked)
    lines = filter(None, out.read_text("utf-8-sig").split("\n"))
    assert sorted(json.loads(line)["custom_id"] for line in lines) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("lines", "model", "change", "message"),
    [
        ([ABC[0], request("b", seed=1), ABC[2]], "m", None, "its answer to 'b' is not for what line 2 of"),
        (ABC[:2], "m", None, "it answers 'c', which is no request in"),
        (ABC, "org/other", None, "'a' was asked of m, and is now asked of org/other"),
        (ABC, "m", lambda saved: saved * 2, "line 4: a second answer"),
        (ABC, "m", lambda saved: saved[:9] + b"\n" + saved, "line 1: tokenway batch did not write this"),
        (ABC, "m", lambda _: b"my notes", "line 1: tokenway batch did not write this"),
        (ABC, "m", lambda _: b'{"id":"batch_req_1","custom_id":"a"}', "line 1: tokenway batch did not write this"),
        (ABC, "m", lambda _: b'{"tokenway": {"version": 2}}\n', "format 2, from a later release"),
    ],
)
def test_an_output_that_is_not_this_batchs_is_left_as_it_is(batch, out, capsys, lines, model, change, message):
    batch(ABC, "m")
    out.write_bytes(before := change(out.read_bytes()) if change else out.read_bytes() + b'{"id":"bat')
    assert batch(lines, model) == (2, 0)
    assert (message in capsys.readouterr().err, out.read_bytes()) == (True, before)


def test_a_tool_whose_properties_were_reordered_is_another_request(batch, capsys):
    def line(names):
        parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
        return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "tools": [tool]}

    assert batch([line("ab")]) == (0, 1)
    assert batch([dict(reversed(line("ab").items()))]) == (0, 0)
    assert (batch([line("ba")]), "belongs to another input" in capsys.readouterr().err) == ((2, 0), True)


@pytest.mark.parametrize(
    ("model", "replica", "status"),
    [
        ({"template": "mistral"}, {}, 2),
        ({"defaults": {"temperature": 0.5}}, {}, 2),
        ({}, {"checkpoint": "v2"}, 2),
        ({"aliases": ["n"], "fleet": {"queue": {"size": 5}}}, {"max_concurrency": 2}, 0),
    ],
)
def test_an_output_is_resumed_only_if_the_model_would_answer_as_before(
    fake_engine, tmp_path, out, model, replica, status
):
    def batch(lines, model, replica):
        replicas = [{"backend": "vllm", "url": fake_engine.url, "checkpoint": "v1", **replica}]
        config = write_config(tmp_path, {"models": [model_on(replicas=replicas, **model)]})
        return subprocess.run([TOKENWAY, "batch", "--config", config, write(tmp_path / "in", lines), out]).returncode

    assert batch(ABC[:1], {}, {}) == 0
    assert (batch(ABC, model, replica), len(results(out))) == (status, 1 if status else 3)


def test_a_fingerprint_stays_what_outputs_have_stored(relay):
    assert relay.http.get("/v1/models/m").json()["fingerprint"] == "7bf009c1d4ee095c"


def save_as_an_editor_does(path):
    shutil.copy(path, path.with_name("draft")).replace(path)


def overwrite_a_byte(path):
    path.write_bytes(path.read_bytes().replace(b"batch_req_", b"batch_req-", 1))


@pytest.mark.parametrize("when", [2, 10], ids=["early", "at the last line"])
@pytest.mark.parametrize(
    ("name", "meddle"),
    [
        ("out.jsonl", save_as_an_editor_does),
        ("out.jsonl", Path.unlink),
        ("out.jsonl", lambda path: path.write_bytes(b"")),
        ("out.jsonl", overwrite_a_byte),
        ("in.jsonl", save_as_an_editor_does),
        ("in.jsonl", lambda path: path.write_text("".join(path.read_text().splitlines(keepends=True)[::-1]))),
    ],
    ids=["output replaced", "output deleted", "output emptied", "output edited", "input replaced", "input rewritten"],
)
def test_a_file_that_changes_during_the_run_is_an_error_and_the_next_run_finishes(
    batch, out, monkeypatch, capsys, name, meddle, when
):
    def append_and_meddle(output, result):
        append(output, result)
        if next(appended) == when:
            meddle(out.with_name(name))

    append, appended, lines = Output.append, itertools.count(1), [request(name) for name in "abcdefghij"]
    monkeypatch.setattr(Output, "append", append_and_meddle)
    assert batch(lines, "--concurrency", "1")[0] == 2
    assert f"{name} was changed" in capsys.readouterr().err
    assert (batch(lines)[0], statuses(out)) == (0, dict.fromkeys("abcdefghij", 200))


def test_a_second_run_is_refused_also_after_the_first_has_rewritten_the_file(batch, out, capsys):
    batch([ABC[0], "{"])
    with open_output(out) as first:
        assert batch(ABC) == (2, 0)
        first.prepare()
        with pytest.raises(ConfigError, match="another tokenway batch is writing"), open_output(out):
            pass
    assert batch(ABC) == (0, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no request"),
        (json.dumps(ABC[0]).encode("utf-16"), "Line 1: it is not UTF-8: save the file as that"),
        (json.dumps(ABC, indent=2).encode(), "each is one JSON object, on one line"),
    ],
    ids=["empty", "UTF-16", "a JSON array"],
)
def test_a_file_of_another_kind_is_one_message(batch, tmp_path, out, capsys, content, message):
    (tmp_path / "other").write_bytes(content)
    assert batch(tmp_path / "other") == (2, 0)
    assert (message in capsys.readouterr().err, out.read_bytes()) == (True, b"")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("{source} {out}", "give MODEL INPUT OUTPUT"),
        ("--url {url} gone.jsonl {out}", "gone.jsonl cannot be read"),
        ("--url {url} {source} {out}/below", "cannot be written: No such file"),
        ("--url {url} {source} /dev/null", "is not a regular file"),
        ("--url {url} {source} {out}.gz", "would be plain text"),
        ("--url {url} typo {source} {out}", "there is no model named 'typo'. Choose from: m"),
        ("--url {url} --dtype float32 {source} {out}", "--dtype is for a MODEL to load"),
        ("--url {url} --endpoint /v1/chat {source} {out}", "--endpoint: there is no route"),
        ("--url {url} --concurrency 0 {source} {out}", "--concurrency must be at least 1"),
        ("--url 127.0.0.1:{closed} {source} {out}", "must have the form http://HOST:PORT"),
        ("--url http://127.0.0.1:{closed} {source} {out}", "the gateway did not answer"),
    ],
)
def test_a_mistake_in_the_command_is_one_line(relay, tmp_path, out, capsys, args, message):
    line = args.format(url=f"{relay.url}/v1/", source=write(tmp_path / "in", ABC), out=out, closed=free_port())
    assert main(["batch", *line.split()]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
