"""What llama-server leaves out or lets pass."""

import json

import pytest

from tests.backends.reference import tokenizer
from tests.backends.remote.scripted import spec_for
from tests.support.engines import llama_server
from tests.support.vision import image_at
from tokenway.backends.contract import ask
from tokenway.backends.interface import Constraint, RequestError, Sampling
from tokenway.backends.remote.llama_server import create, schemas
from tokenway.backends.remote.llama_server.hidden_tokens import HiddenTokens, ends_inside_character
from tokenway.backends.remote.llama_server.prompt import PromptSpeller

pytestmark = pytest.mark.usefixtures("closing_clients")


class Pieces:
    def __init__(self, *pieces):
        self.size, self.token_bytes = len(pieces), pieces.__getitem__


async def connected(url, **fields):
    backend = create(spec_for(url, tokenizer(), **fields))
    await backend.connect()
    return backend


def test_every_spelling_of_a_gap_is_found():
    hidden = HiddenTokens(Pieces(b"\xf0", b"\x9f\xa6", b"\xf0\x9f", b"\xa6", b"\x99", b"\x9f", b"a"))
    assert sorted(hidden.spellings("🦙", 2, [4])) == [[0, 1], [2, 3]]
    assert hidden.spellings("🦙", 3, [4]) == [[0, 5, 3]]
    assert hidden.spellings("🦙", 1, [4]) == hidden.spellings("\ufffda", 1, [6]) == hidden.spellings("", 1, []) == []


@pytest.mark.parametrize(
    ("sample_ids", "expected"),
    [([3], "<s> a@@ a<\u200bs>@\u200b@\u200b@<s>"), ([0, 2], "a@@a<\u200bs>@\u200b@\u200b@<s>")],
    ids=["it adds nothing", "it adds a BOS, and a space before text"],
)
def test_a_prompt_with_an_image_is_spelled_for_the_server_to_read_back(sample_ids, expected):
    pieces = Pieces(b"<s>", b"<image>", b" a", b"a", b"<", b"s>", b"@@@")
    pieces.control_ids = {0, 1}
    prompt = PromptSpeller(pieces, sample_ids).prompt([0, 2, 1, 2, 4, 5, 6, 0], [image_at(2, b"png")], marker="@@")
    assert prompt == {"prompt_string": expected, "multimodal_data": [b"png"]}


def test_each_proper_prefix_of_a_character_ends_inside_it():
    for character in "aé世🦙":
        spelled = character.encode()
        cuts = [ends_inside_character(spelled[:end]) for end in range(1, len(spelled) + 1)]
        assert cuts == [True] * (len(spelled) - 1) + [False]


@pytest.mark.slow
async def test_a_grammar_that_the_server_would_ignore_is_refused(llama_server_url):
    constraint = Constraint("json_schema", json.dumps({"type": "string", "pattern": r"^\p{L}$"}))
    with pytest.raises(RequestError, match="cannot enforce"):
        await ask(await connected(llama_server_url), [1, 100], 5, constraint=constraint)


@pytest.mark.slow
async def test_an_ignored_grammar_that_no_rule_foresees_is_refused_too(llama_server_url, monkeypatch):
    monkeypatch.setattr(schemas, "RULES", ())
    constraint = Constraint("json_schema", json.dumps({"type": "string", "pattern": r"^\S$"}))
    with pytest.raises(RequestError, match="cannot enforce this JSON Schema"):
        await ask(await connected(llama_server_url), [1, 100], 5, constraint=constraint)


@pytest.mark.slow
async def test_an_emoji_with_two_spellings_is_read_as_the_likelier(llama_server_url):
    backend, prompt = await connected(llama_server_url), tokenizer().encode("🦙🦙🦙🦙")
    llama = tokenizer().encode("🦙")
    backend._server.hidden.spellings = lambda *_: [[llama[0], llama[1] + 1], llama[:2], [llama[0], llama[1] - 1]]
    assert (await ask(backend, prompt, 3)).ids == llama


@pytest.mark.slow
async def test_the_servers_flags_change_nothing_and_one_slot_is_enough(llama_server_url):
    flags = "--api-key k --mirostat 2 --xtc-probability 1 --dry-multiplier 5 --repeat-penalty 3 --ignore-eos -l 28+50"
    # No other test's prompt begins like this one: a cached prefix differs enough in its rounding to change a draw.
    prompt, sampling = tokenizer().encode("Flags: 你好世界，你好世界，你"), Sampling(temperature=0.7, seed=5)
    with llama_server(*flags.split(), slots=1, context_length=256) as server:
        flagged = await ask(await connected(server.url, api_key="k"), prompt, 12, sampling, top_logprobs=1)
    plain = await ask(await connected(llama_server_url), prompt, 12, sampling, top_logprobs=1)
    assert flagged.ids == plain.ids
    assert [score.logprob for score in flagged.scores] == pytest.approx([s.logprob for s in plain.scores], abs=0.05)
