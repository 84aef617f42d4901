"""A real gateway in front of the scripted engine, which it finds as it would any plug-in."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai

from tests.backends.reference import tokenizer
from tests.support.engines import tokenizer_folder
from tests.support.gateway import gateway

KEY = "a-key-for-the-scripted-gateway"
TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for c in m.tool_calls %}CALL {{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}\
{% if m.tool_call_id %} FOR {{ m.tool_call_id }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
"""
WITH_TOOLS = "{% for tool in tools or [] %}TOOL {{ tool.function | tojson }}\n{% endfor %}" + TURNS + "{% endif %}"
MODELS = {
    "plain": {},
    "opens": {"template": TURNS + "<think>\n{% endif %}", "tool_format": "hermes"},
    "thinks": {"template": TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"},
    **{name: {"template": WITH_TOOLS, "tool_format": name} for name in ("hermes", "llama3", "mistral")},
}
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
VERDICT = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def call(city, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


class Scripted:
    def __init__(self, running, folder):
        self.url, self.http, self._folder = running.url, running.http, folder
        self.http.headers["x-api-key"] = KEY
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=300)

    def says(self, *free, constrained="", interrupted="", step=1, dies_after=None):
        """Each piece of `free` is tokenized alone. `interrupted` follows tokens that the script does not have."""
        script = {"free": free, "constrained": [constrained], "interrupted": [interrupted]}
        (self._folder / "script.json").write_text(json.dumps({**script, "step": step, "dies_after": dies_after}))
        (self._folder / "requests").write_text("")

    @property
    def requests(self):
        return [json.loads(line) for line in (self._folder / "requests").read_text().splitlines()]

    @property
    def prompt(self):
        return tokenizer().spell(self.requests[0]["prompt"]).decode()

    def events(self, path, **body):
        """A stream's events, once each one's name is known to be its type."""
        reply = self.http.post(path, json={**body, "stream": True})
        assert reply.status_code == 200, reply.text
        events = []
        for text in reply.text.removesuffix("\n\n").split("\n\n"):
            if not text.startswith(":"):
                name, data = text.split("\n")
                events.append(json.loads(data.removeprefix("data: ")))
                assert name == f"event: {events[-1]['type']}"
        return events


@contextmanager
def scripted_gateway(models=MODELS):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (plug_in := folder / "scripted-1.dist-info").mkdir()
        (plug_in / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
        (plug_in / "entry_points.txt").write_text("[tokenway.backends]\nscripted = scripted_engine:ScriptedEngine\n")
        (folder / "scripted_engine.py").symlink_to(Path(__file__).with_name("scripted_engine.py"))
        config = {
            "models": [_model(folder, model, **settings) for model, settings in models.items()],
            "keys": [{"name": "tests", "key": KEY}],
        }
        with gateway(config=config, env={**os.environ, "PYTHONPATH": name}) as running:
            scripted = Scripted(running, folder)
            with scripted.openai, scripted.anthropic:
                yield scripted


def _model(folder, name, template=None, standbys=(), **settings):
    if template:
        (file := folder / f"{name}.jinja").write_text(template)
        settings["template"] = str(file)
    replica = {"backend": "scripted", "checkpoint": "test", "options": {"folder": str(folder)}}
    settings["fleet"] = {"health": {"audit_interval": 0}}  # an audit would be answered from the script, and recorded
    return {"name": name, "source": str(tokenizer_folder()), "replicas": [replica, *standbys], **settings}
