"""From a client's image to what an engine is given, in every dialect."""

import asyncio
import base64
import json
import time
from contextlib import asynccontextmanager

import PIL.Image
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.gateway.core.lab import Engine, caller_of, catalog_of, replica, run_operation
from tests.gateway.text.formats.family_table import speaker
from tests.support.published_templates import stand_in_model, templates
from tests.support.vision import circle, data_url, saved
from tokenway.backends import EngineError, Image, Score, Step
from tokenway.gateway import operations
from tokenway.gateway.access import Caller, MemoryAccounts, MemoryCharge
from tokenway.gateway.core.prompting.images import preparing
from tokenway.gateway.core.prompting.images.decoding import Header, convert, read_header
from tokenway.gateway.dialects.anthropic import MessagesBody
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody
from tokenway.gateway.dialects.responses import ResponsesBody
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.errors import InvalidRequestError
from tokenway.gateway.schema import Chat, Message
from tokenway.gateway.storage import ResponseStore, StorageSettings, open_store

RED, BLUE = circle("red"), circle("blue", "JPEG")
SAID = {"role": "assistant", "content": "Yes"}
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = """{% for m in messages %}[{{ m.role }}]{% if m.content is string or m.role == "tool" %}{{ m.content }}\
{% else %}{% for part in m.content %}{{ "PLACEHOLDER" if part.type == "image" else part.text }}{% endfor %}{% endif %}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>\
{% endfor %}[assistant]"""


class Seer(Engine):
    """Each image becomes 100 more tokens."""

    def __init__(self, max_images=2, dies=False):
        super().__init__(max_images=max_images, prompt_logprobs=True)
        self.dies = dies

    async def generate(self, request):
        self.requests.append(request)
        scores = request.score_prompt_from and [Score(-1.0)] * (len(request.prompt) - request.score_prompt_from)
        length = len(request.prompt) + 100 * len(request.images) if request.images else None
        yield Step([70][: request.max_tokens], prompt_scores=scores, prompt_tokens=length)
        if self.dies:
            self.alive = False
            raise EngineError("it died")
        yield Step(finish="length")


@pytest.fixture
def seeing(monkeypatch, tmp_path):
    @asynccontextmanager
    async def seeing(*engines, **settings):
        async def ask(body_type=ChatBody, operation=operations.generate, *more, **fields):
            prepared = await run_operation(operation, body_type, fields, model, ask.caller, *more)
            ask.adjustments = prepared.work.adjustments
            return json.loads(encode(await prepared.reply()))

        ask.caller = Caller()

        def seen(engine=engines[0]):
            request = engine.requests[-1]
            spans = [model.tokenizer.spell(request.prompt[it.start : it.end]).decode() for it in request.images]
            assert spans == [PLACEHOLDER] * len(spans)
            return model.tokenizer.spell(request.prompt).decode().replace(PLACEHOLDER, "@"), [
                it.data for it in request.images
            ]

        source, by_url = (
            stand_in_model(tmp_path, TEMPLATE.replace("PLACEHOLDER", PLACEHOLDER)),
            dict(zip("abcd", engines, strict=False)),
        )
        entry = {"source": str(source), "replicas": [*map(replica, by_url)], **settings}
        async with catalog_of(monkeypatch, by_url, entry) as catalog:
            model = catalog.find("m")
            yield ask, seen

    return seeing


def image(data):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data)}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts]}


def block(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


async def test_every_dialect_gives_the_same_prompt_and_counts_the_images_tokens(seeing):
    expected = "[user]@Or@?</s>[assistant]", [RED, BLUE]
    async with seeing(engine := Seer()) as (ask, seen):
        reply = await ask(messages=[user(image(RED), "Or", image(BLUE), "?")], n=2)
        assert seen() == expected and reply["usage"]["prompt_tokens"] == len(engine.requests[0].prompt) + 200
        await ask(MessagesBody, messages=[user(block(RED), "Or", block(BLUE), "?")], max_tokens=1)
        assert seen() == expected
        red, blue = ({"type": "input_image", "image_url": data_url(data)} for data in (RED, BLUE))
        store = ResponseStore(open_store(StorageSettings(), None), ask.caller)
        stored = await ask(ResponsesBody, operations.respond, store, input=[user(red, "Or", blue, "?")])
        assert seen() == expected
        await ask(ResponsesBody, operations.respond, store, input="And?", previous_response_id=stored["id"])
        assert seen()[1] == [RED, BLUE]
        scored = await ask(LikelihoodsBody, operations.likelihoods, messages=[user(image(RED))], candidates=["a"])
        assert seen()[1] == [RED] and scored["usage"]["prompt_tokens"] == engine.requests[-1].score_prompt_from + 100


async def test_an_image_in_a_result_is_shown_though_the_template_takes_only_text_there(seeing):
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = user({"type": "tool_result", "tool_use_id": "a", "content": [block(BLUE)]})
    async with seeing(Seer()) as (ask, seen):
        await ask(MessagesBody, messages=[user(block(RED)), called, result], max_tokens=1)
        text, images = seen()
    assert text.startswith("[user]@</s>") and text.endswith("[tool]@</s>[assistant]") and images == [RED, BLUE]


async def test_a_typed_placeholder_stays_text(seeing):
    async with seeing(engine := Seer()) as (ask, seen):
        await ask(messages=[user(PLACEHOLDER, image(RED))])
        assert seen() == ("[user]@@</s>[assistant]", [RED])
    (shown,) = engine.requests[0].images
    assert (shown.start, shown.end) == (len("[user]" + PLACEHOLDER), len("[user]" + PLACEHOLDER) + 3)


async def test_old_images_make_room_for_new_ones_and_new_ones_past_the_limit_are_refused(seeing):
    async with seeing(Seer()) as (ask, seen):
        await ask(messages=[user(image(RED), image(BLUE)), SAID, user(image(RED))])
        assert seen() == ("[user][image omitted]@</s>[assistant]Yes</s>[user]@</s>[assistant]", [BLUE, RED])
        assert [(it.field, it.kind) for it in ask.adjustments.made] == [("messages[0].content[0]", "media")]
        with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\]: .* at most 2 images"):
            await ask(messages=[user(*[image(RED)] * 3)])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (RED[: len(RED) // 2], "damaged"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF", "not an image"),
        ("é", "neither"),
    ],
)
async def test_a_bad_image_is_refused_by_its_place_and_no_engine_is_asked(seeing, given, cause):
    async with seeing(engine := Seer()) as (ask, _):
        with pytest.raises(InvalidRequestError, match=rf"messages\[0\].content\[1\]: .*{cause}"):
            await ask(messages=[user("See", image(given))])
    assert engine.requests == []


@pytest.mark.parametrize("field", [{"echo": True}, {"prompt_logprobs": 0}, {"truncate_prompt_tokens": 5}])
async def test_what_needs_the_expanded_prompt_is_refused(seeing, field):
    async with seeing(Seer()) as (ask, _):
        with pytest.raises(InvalidRequestError, match=f"{min(field)}: cannot be combined with images"):
            await ask(messages=[user(image(RED))], **field)


async def test_images_go_only_to_engines_that_see_and_move_with_their_answer(seeing):
    engines = Seer(max_images=0), Seer(dies=True), Seer()
    tiers = [replica(url, tier=tier) for tier, url in enumerate("abc")]
    async with seeing(*engines, replicas=tiers) as (ask, seen):
        await ask(messages=[user(image(RED))])
        assert (engines[0].requests, seen(engines[2])[1], engines[2].requests[0].generated) == ([], [RED], [70])


async def test_a_conversation_is_routed_by_its_first_image(seeing):
    async with seeing(*(engines := [Seer() for _ in range(3)])) as (ask, _):
        for shade in range(12):
            first = user("What is this?", image(circle((shade, 0, 0), size=(9, 9))))
            await ask(messages=[first])
            await ask(messages=[first, {"role": "assistant", "content": "A dot."}, user(image(RED))])
    firsts = [[request.images[0].digest for request in engine.requests] for engine in engines]
    assert all(each and each[::2] == each[1::2] for each in firsts)


async def test_a_url_is_fetched_only_from_a_listed_host_even_after_a_redirect(seeing):
    async def serve(request):
        asked.append(request.path)
        if request.path == "/missing":
            raise web.HTTPNotFound
        if target := request.query.get("to"):
            raise web.HTTPFound(target)
        return web.Response(body=RED)

    asked, apps = [], [web.Application(), web.Application()]
    for app in apps:
        app.router.add_get("/{name}", serve)
    async with TestServer(apps[0]) as listed, TestServer(apps[1]) as other:
        here, there = (f"http://127.0.0.1:{server.port}" for server in (listed, other))
        async with seeing(Seer(), image_hosts=[f"127.0.0.1:{listed.port}"]) as (ask, seen):
            await ask(messages=[user(image(f"{here}/a?to=/b"))])
            assert seen()[1] == [RED]
            refused = {
                f"{there}/no": "fetches no image",
                f"{here}/c?to={there}/no": "redirects",
                f"{here}/missing": "404",
            }
            for url, cause in refused.items():
                with pytest.raises(InvalidRequestError, match=cause):
                    await ask(messages=[user(image(url))])
    assert asked == ["/a", "/b", "/c", "/missing"]


async def test_a_signed_url_is_sent_to_the_letter(seeing):
    async def serve(request):
        asked.append(request.raw_path)
        if request.path == "/moved":
            return web.Response(status=302, headers={"location": signed})
        return web.Response(body=RED)

    asked, app, signed = [], web.Application(), "/a%2Fb%7E(1).png?credential=x%2Fy%3D&signature=%2b+z"
    app.router.add_get("/{name:.*}", serve)
    async with TestServer(app) as server, seeing(Seer(), image_hosts=[f"127.0.0.1:{server.port}"]) as (ask, _):
        for path in signed, "/moved", "/é a.png":
            await ask(messages=[user(image(f"http://127.0.0.1:{server.port}{path}"))])
    assert asked == [signed, "/moved", signed, "/%C3%A9%20a.png"]


@pytest.mark.parametrize(
    "given",
    [
        RED[: len(RED) // 2],
        saved(PIL.Image.new("RGB", (1, 1)), "PNG"),
        saved(PIL.Image.new("RGB", (4, 1000)), "PNG"),
        b'<svg xmlns="http://www.w3.org/2000/svg"/>',
        b"P6 7080 7080 255 ",
        "é",
        "expired",
    ],
    ids=["half written", "one pixel", "a strip", "SVG", "50.1 megapixels", "not base64", "expired"],
)
async def test_an_image_in_history_that_cannot_be_shown_becomes_a_note(seeing, given):
    async with TestServer(web.Application()) as server:
        given = f"http://127.0.0.1:{server.port}/expired" if given == "expired" else given
        async with seeing(Seer(), image_hosts=[f"127.0.0.1:{server.port}"]) as (ask, seen):
            await ask(messages=[user(image(given)), SAID, user(image(RED))])
            assert seen() == ("[user][image omitted]</s>[assistant]Yes</s>[user]@</s>[assistant]", [RED])
    assert [(it.field, it.kind) for it in ask.adjustments.made] == [("messages[0].content[0]", "media")]


async def test_an_image_is_decoded_once_for_each_salt_however_many_turns_repeat_it(seeing, monkeypatch):
    decoded = []
    monkeypatch.setattr(preparing, "convert", lambda data: decoded.append(data) or convert(data))
    turned = circle("teal", "WEBP")
    damaged = circle("teal")[:200]
    async with seeing(engine := Seer()) as (ask, _):
        for salt in "aaab":
            await ask(messages=[user(image(damaged), image(turned)), SAID, user("And?")], cache_salt=salt)
    assert decoded == [turned, damaged] * 2
    first, *_, last = digests = [request.images[0].digest for request in engine.requests]
    assert digests == [first] * 3 + [last] and first != last


async def test_decoding_is_charged_to_the_key_and_an_image_beyond_its_memory_is_not_decoded(seeing, monkeypatch):
    accounts, held = MemoryAccounts(), []
    monkeypatch.setattr(preparing, "convert", lambda data: held.append(accounts.charged["a"]) or convert(data))
    flat, large = (saved(PIL.Image.new("RGB", (side, side)), "WEBP", lossless=True) for side in (1000, 2000))
    async with seeing(Seer()) as (ask, _):
        ask.caller = caller_of("a", MemoryCharge(accounts, "a", 50 * 2**20))
        await ask(messages=[user(image(flat))])
        with pytest.raises(InvalidRequestError, match="bytes of memory, and a key has 52428800"):
            await ask(messages=[user(image(large))])
    assert held == [read_header(flat).decoding_bytes] and 0 < accounts.charged["a"] < 100_000


async def test_all_keys_together_decode_within_one_budget(monkeypatch):
    def slow_convert(data):
        running.append(data)
        at_once.append(len(running))
        time.sleep(0.02)
        running.remove(data)

    running, at_once = [], []
    monkeypatch.setattr(preparing, "convert", slow_convert)
    header = Header(7000, 7000, preparing.DECODING_BYTES // 2 + 1)
    await asyncio.gather(*(preparing.plain_file(b"", key.encode(), header, caller_of(key), 60) for key in "abc"))
    assert at_once == [1, 1, 1]


@pytest.mark.slow
def test_published_templates_place_an_image_as_they_do_for_transformers():
    from tests.gateway.text.formats.test_published_templates import theirs

    parts, found = [{"type": "text", "text": "Look:"}, {"type": "image"}, {"type": "text", "text": "Well?"}], {}
    for name in templates():
        if placeholder := (model := speaker(name)).format.image:
            found[name] = placeholder.text
            rendered = model.format.render(
                Chat([Message("user", parts=["Look:", Image(data=RED, digest=b"", start=0, end=0), "Well?"])])
            )
            assert rendered.text == theirs(model, [{"role": "user", "content": parts}], add_generation_prompt=True), (
                name
            )
            assert len([*placeholder.spans(model.tokenizer.encode(rendered.text))]) == 1, name
    expected = {"qwen2_5_vl": PLACEHOLDER, "qwen3_vl": PLACEHOLDER, "gemma3": "<start_of_image>", "gemma4": "<|image|>"}
    assert expected.items() <= found.items() and "Qwen-Qwen3-0.6B" not in found
