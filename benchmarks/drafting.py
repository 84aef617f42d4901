"""What drafts gain each in-process engine, and what they cost where they do not help.

Two copies of an engine take turns step by step, so that the machine's drift falls on both alike. Nothing else would
show a loss of 3%. There is no HTTP here, and reading the prompts is not timed.
"""

import json
import time
from collections.abc import Callable
from contextlib import closing

from benchmarks.contest import Settings
from benchmarks.engine_load import TOPICS
from benchmarks.engine_servers import CONTEXT_LENGTH, LARGER_MODEL, SLOTS
from benchmarks.engines import TOKENS, UNIT
from benchmarks.figures import OURS, Comparison, Target
from tests.backends.reference import tokenizer
from tests.support.engines import gguf_file, model_folder
from tokenway.backends import Constraint, EngineSpec, Sampling, TokenRequest
from tokenway.backends.local.engine import Engine
from tokenway.backends.local.grammar import GrammarCompiler
from tokenway.backends.local.job import Job
from tokenway.backends.local.model import Model
from tokenway.backends.local.options import LlamaCppOptions, TransformersOptions

PLAIN = "without drafts"
CODE = """def summarize_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = sum(item["count"] * item["unit_price"] for item in order["items"])
        shipping = 0 if price > FREE_SHIPPING_ABOVE else SHIPPING_FEES[order["region"]]
        customer = order["customer"]["email"].strip().lower()
        totals[customer] = totals.get(customer, 0) + round(price * (1 + tax_rate) + shipping, 2)
    return dict(sorted(totals.items(), key=lambda pair: pair[1], reverse=True))
"""
EDIT = f"Rename this function to total_by_customer.\n\n```python\n{CODE}```"
# Without this start of the answer, one model would only explain, and the other would write a docstring.
EDIT_OPENING = "```python\ndef total_by_customer(orders, tax_rate):\n    totals"
FIELDS = {
    "customer_satisfaction_level": {"enum": ["low", "medium", "high"]},
    "mentions_late_or_missing_delivery": {"type": "boolean"},
    "number_of_products_mentioned": {"type": "integer", "minimum": 0, "maximum": 9},
    "requires_follow_up_by_support_team": {"type": "boolean"},
    "suggested_reply_channel_for_customer": {"enum": ["email", "phone", "none"]},
    "contains_personally_identifiable_information": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
REVIEW = "Label this review in JSON: The kettle came a week late, but it works, and the two mugs are lovely."


Loader = Callable[[int | None], Model]  # from `draft_tokens`


async def drafts(settings: Settings) -> list[Comparison]:
    loaders = {
        "transformers, 135M": _transformers,
        "llama.cpp, 135M Q8_0": _llama_cpp(str(gguf_file("q8_0"))),
        "llama.cpp, 1.7B Q4_0": _llama_cpp(str(gguf_file("q4_0", LARGER_MODEL))),
    }
    return [row for name, load in loaders.items() for row in _compare(name, load, settings)]


def _transformers(draft_tokens: int | None) -> Model:
    from tokenway.backends.local.pytorch.loading import load_model

    spec = EngineSpec(model=str(model_folder()), vocabulary=tokenizer())
    return load_model(spec, TransformersOptions(device="cpu", draft_tokens=draft_tokens))


def _llama_cpp(file: str) -> Loader:
    from tokenway.backends.local.ggml.loading import load_model

    spec, cells = EngineSpec(model=file, vocabulary=tokenizer()), SLOTS * CONTEXT_LENGTH
    return lambda draft_tokens: load_model(spec, LlamaCppOptions(cache_tokens=cells, draft_tokens=draft_tokens))


def _compare(engine: str, load: Loader, settings: Settings) -> list[Comparison]:
    def essays(clients: int, tokens: int) -> Callable[[int], list[TokenRequest]]:
        prompts = [f"Write a long essay about {topic}." for topic in TOPICS]
        return lambda turn: [
            _request(prompts[(turn + n) % len(prompts)], settings.sized(tokens), Sampling(temperature=0.7, seed=turn))
            for n in range(clients)
        ]

    greedy, form = Sampling(temperature=0), Constraint("json_schema", json.dumps(SCHEMA))
    loads = {
        "an edit of code": (lambda _: [_request(EDIT, settings.sized(2 * TOKENS), greedy, opening=EDIT_OPENING)], 1.4),
        "JSON with long keys": (lambda _: [_request(REVIEW, 200, greedy, constraint=form)], 1.3),
        "prose": (essays(1, 2 * TOKENS), 0.97),
        f"prose, {SLOTS} at once": (essays(SLOTS, TOKENS), 0.97),
    }
    rows = []
    with closing(load(None)) as drafting, closing(load(0)) as plain:
        engines = {OURS: Engine(drafting), PLAIN: Engine(plain)}
        for work, (requests, least) in loads.items():
            runs = [_race(engines, requests(turn)) for turn in range(settings.repeats)]
            samples = {name: [run[name] for run in runs] for name in engines}
            rows.append(
                Comparison(
                    f"Drafts on {engine}: {work}", UNIT, samples, [Target(PLAIN, least, at_least=True)], paired=True
                )
            )
    return rows


def _request(
    prompt: str, tokens: int, sampling: Sampling, opening: str = "", constraint: Constraint | None = None
) -> TokenRequest:
    ids = tokenizer().encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{opening}")
    return TokenRequest(prompt=ids, max_tokens=tokens, sampling=sampling, top_logprobs=5, constraint=constraint)


def _race(engines: dict[str, Engine], requests: list[TokenRequest]) -> dict[str, float]:
    """Tokens a second. The engine that is behind takes the next step."""
    size = tokenizer().size
    for engine in engines.values():
        starting = set()
        for request in requests:
            form = request.constraint
            grammar = GrammarCompiler(tokenizer(), size).compile(form, (), frozenset()) if form else None
            engine.add(job := Job(request, size, grammar))
            starting.add(job)
        while starting:
            starting -= {job for job, _ in engine.step()}
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    while busy := [name for name, engine in engines.items() if engine.busy]:
        name, began = min(busy, key=tokens.__getitem__), time.perf_counter()
        outcomes = engines[name].step()
        seconds[name] += time.perf_counter() - began
        for _, step in outcomes:
            if isinstance(step, Exception):
                raise step
            tokens[name] += len(step.ids)
    return {name: tokens[name] / seconds[name] for name in engines}
