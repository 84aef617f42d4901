"""Earlier answers keep their ids, on an engine that writes what no tokenizer would."""

import json
from contextlib import asynccontextmanager

import pytest

from tests.gateway.core.lab import Engine, caller_of, catalog_of, replica, run_operation
from tests.gateway.core.test_forcing import tool
from tests.support.published_templates import stand_in_model, templates
from tokenway.backends import Score, Step
from tokenway.gateway import operations
from tokenway.gateway.core.models.answer_memory import digest
from tokenway.gateway.dialects.anthropic import MessagesBody
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.completions import CompletionBody
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.errors import InvalidRequestError

HI, MORE = {"role": "user", "content": "Hi"}, {"role": "user", "content": "More"}
CALL = '<tool_call>{"arguments":{"city":"Oslo"},  "name":"get_weather"}</tool_call>'


class Speller(Engine):
    """It writes each piece of `says` as ids of its own, and then ends the turn."""

    async def generate(self, request):
        self.requests.append(request)
        tokenizer = self.model.tokenizer
        ids = [*(token for piece in self.says for token in tokenizer.encode_continuation(piece)), self.end]
        for token in ids[: request.max_tokens]:
            scores = [] if request.top_logprobs is None else [Score(-token)]
            yield Step([token], scores, "stop" if token == self.end else None, weight_version="step-7")
        yield Step(finish="length")

    async def ask(self, *says, messages, account="a", body_type=ChatBody, **fields):
        self.says = says
        fields["messages"] = messages
        prepared = await run_operation(operations.generate, body_type, fields, self.model, caller_of(account))
        return json.loads(encode(await prepared.reply()))

    async def chat(self, *says, **fields):
        reply = await self.ask(*says, **{"return_token_ids": True, "logprobs": True, **fields})
        (choice,) = reply["choices"]
        return {**choice, "prompt": reply["prompt_token_ids"], "all": reply["prompt_token_ids"] + choice["token_ids"]}


@asynccontextmanager
async def speller(monkeypatch, **settings):
    model = {"rollouts": True, "replicas": [replica("a", checkpoint="run-1")], **settings}
    async with catalog_of(monkeypatch, {"a": (engine := Speller(context_length=50_000))}, model) as catalog:
        engine.model = catalog.find("m")
        engine.end = engine.model.format.end_of_turn
        yield engine


def without_ids(choice):
    return {name: value for name, value in choice["message"].items() if name in ("role", "content", "tool_calls")}


def reply_to(choice):
    calls = choice["message"].get("tool_calls", ())
    return [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in calls] or [MORE]


def extends(later, earlier):
    """Once the reply is known to say the same."""
    fact = later["prompt"][: len(earlier["all"])] == earlier["all"]
    assert later["rollout"]["extends"] is fact
    return fact


@pytest.mark.parametrize(
    ("says", "fields"),
    [
        ((" vent", "ure"), {}),
        (("  padded", " \n"), {}),
        ((), {}),
        (("a", "<|im_start|>", "b"), {}),
        ((" vent", "ure", " on"), {"max_tokens": 2}),
        (("世界🦙",), {"max_tokens": 1}),
        ((" vent", "ure", " STOP", "PED"), {"stop": "STOP"}),
        (("<think>", "Hm.", "</think>", " vent", "ure"), {"template": "kept"}),
        (("So", CALL), {"tools": [tool()]}),
        ((CALL, CALL), {"tools": [tool()], "parallel_tool_calls": False}),
    ],
)
@pytest.mark.parametrize("remembers", [True, False])
async def test_each_turn_extends_the_last_and_each_id_has_its_entry(monkeypatch, tmp_path, says, fields, remembers):
    settings, fields = {}, dict(fields)
    if fields.pop("template", None):
        turn = "{{ m.role }}\n{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}<|im_end|>"
        (file := tmp_path / "t.jinja").write_text(
            f"{{% for m in messages %}}{turn}{{% endfor %}}{{{{ 'assistant\\n' }}}}"
        )
        settings["template"] = str(file)
    async with speller(monkeypatch, **settings) as engine:
        messages, turns = [HI], []
        for number in range(3):
            turns.append(
                choice := await engine.chat(
                    *says, messages=messages, account="a" if remembers else str(number), **fields
                )
            )
            assert [entry["id"] for entry in choice["logprobs"]["content"]] == choice["token_ids"]
            messages = [*messages, without_ids(choice) if remembers else choice["message"], *reply_to(choice)]
        prompt = engine.model.tokenizer.spell(turns[2]["prompt"]).decode(errors="replace")
    assert turns[0]["rollout"].pop("trajectory_digest") == turns[0]["message"]["trajectory_digest"]
    assert turns[0]["rollout"] == {"extends": None, "checkpoint": "run-1", "weight_versions": ["step-7"]}
    assert extends(turns[1], turns[0]) and extends(turns[2], turns[1])
    assert prompt.count("<tool_call>") == prompt.count("</tool_call>")


async def test_without_rollouts_the_reply_is_plain_and_history_is_tokenized_anew(monkeypatch):
    async with speller(monkeypatch, rollouts=False) as engine:
        first = await engine.chat(" vent", "ure", messages=[HI])
        second = await engine.chat("a", messages=[HI, first["message"], MORE])
    assert "rollout" not in first and "token_ids" not in first["message"] and len(first["logprobs"]["content"]) == 2
    assert second["prompt"][: len(first["all"])] != first["all"]


async def test_an_answer_that_is_edited_or_another_keys_or_forgotten_does_not_extend(monkeypatch):
    async with speller(monkeypatch) as engine:
        first = await engine.chat(" vent", "ure", messages=[HI])
        history = [HI, without_ids(first), MORE]
        assert not extends(await engine.chat("a", messages=history, account="b"), first)
        assert not extends(await engine.chat("a", messages=[HI, {"role": "assistant", "content": "No"}, MORE]), first)
        monkeypatch.setattr("tokenway.gateway.core.models.answer_memory.BYTES_PER_ACCOUNT", 1100)  # two answers
        first = await engine.chat(" vent", "ure", messages=[HI], account="c")
        second = await engine.chat("a", messages=history, account="c")
        await engine.chat("b", messages=[MORE], account="c")
        assert extends(second, first)
        assert not extends(await engine.chat("a", messages=[*history, without_ids(second), MORE], account="c"), second)


@pytest.mark.parametrize("account", ["a", "as on another gateway"])
@pytest.mark.parametrize(
    ("before", "fields"),
    [
        ([{"role": "user", "content": "Hello"}], {}),
        ([{"role": "system", "content": "Be brief."}, HI], {}),
        ([HI], {"tools": [tool()]}),
    ],
    ids=["question edited", "system message added", "tool added"],
)
async def test_a_message_sent_back_whole_after_another_history_does_not_extend(monkeypatch, account, before, fields):
    async with speller(monkeypatch) as engine:
        first = await engine.chat(" vent", "ure", messages=[HI])
        second = await engine.chat("a", messages=[*before, first["message"], MORE], account=account, **fields)
    assert not extends(second, first)


async def test_one_text_that_was_spelled_two_ways_is_told_apart_only_by_its_ids(monkeypatch):
    async with speller(monkeypatch) as engine:
        first, _ = await engine.chat(" vent", "ure", messages=[HI]), await engine.chat(" venture", messages=[HI])
        assert not extends(await engine.chat("a", messages=[HI, without_ids(first), MORE]), first)
        assert extends(await engine.chat("a", messages=[HI, first["message"], MORE]), first)


@pytest.mark.parametrize("change", [lambda ids: ids[1:], lambda ids: ids + ids, lambda _: [10**6], lambda _: [-1]])
async def test_ids_that_do_not_spell_their_message_are_refused(monkeypatch, change):
    async with speller(monkeypatch) as engine:
        message = (await engine.chat(" vent", "ure", messages=[HI]))["message"]
        with pytest.raises(InvalidRequestError, match=r"messages\[1\].token_ids: these ids do not spell"):
            await engine.chat(messages=[HI, message | {"token_ids": change(message["token_ids"])}, MORE])


async def test_the_messages_api_extends_too(monkeypatch):
    async with speller(monkeypatch) as engine:
        asked = {"body_type": MessagesBody, "max_tokens": 9}
        first = await engine.ask(" vent", "ure", messages=[HI], **asked)
        second = await engine.ask("a", messages=[HI, {"role": "assistant", "content": first["content"]}, MORE], **asked)
    assert (first["rollout"]["extends"], second["rollout"]["extends"]) == (None, True)


@pytest.mark.slow
async def test_qwen3_keeps_its_thinking_within_a_tool_loop_and_drops_it_at_the_next_question(monkeypatch, tmp_path):
    source = stand_in_model(tmp_path, templates()["Qwen-Qwen3-0.6B"].read_text())
    async with speller(monkeypatch, source=str(source)) as engine:
        first = await engine.chat("<think>Hm.</think>", CALL, messages=[HI], tools=[tool()])
        history = [HI, without_ids(first), *reply_to(first)]
        second = await engine.chat("<think>So.</think>Sunny.", messages=history, tools=[tool()])
        third = await engine.chat("a", messages=[*history, second["message"], MORE], tools=[tool()])
        assert b"Hm." not in engine.model.tokenizer.spell(third["prompt"])
    assert extends(second, first) and not extends(third, second)


async def test_each_prompt_of_a_batch_has_its_own_trajectory(monkeypatch):
    async with speller(monkeypatch) as engine:
        engine.says = ["Yes"]
        fields = {"prompt": [[5, 6], [7, 8]], "return_token_ids": True}
        prepared = await run_operation(operations.generate, CompletionBody, fields, engine.model)
        for choice in (await prepared.reply()).choices:
            assert choice.rollout.trajectory_digest == digest([*choice.prompt_token_ids, *choice.token_ids])
