"""What drafts gain each in-process engine, and what they cost where they do not help."""

from pathlib import Path

from benchmarks.contest import Settings, in_turns
from benchmarks.engine_load import WITH_LOGPROBS, Body, chat, essays, send_burst
from benchmarks.engine_servers import LARGER_MODEL, SLOTS, running, tokenway
from benchmarks.engines import NO_DRAFTS, TOKENS, UNIT
from benchmarks.figures import OURS, Comparison, Target
from tests.support.engines import gguf_file, model_folder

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
EDIT = [
    {"role": "user", "content": f"Rename this function to total_by_customer.\n\n```python\n{CODE}```"},
    {"role": "assistant", "content": "```python\ndef total_by_customer("},  # the small model would only explain
]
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


async def drafts(settings: Settings) -> list[Comparison]:
    models = {"transformers, 135M": model_folder(), "llama.cpp, 1.7B Q4_0": gguf_file("q4_0", LARGER_MODEL)}
    return [row for name, model in models.items() for row in await _compare(name, model, settings)]


async def _compare(engine: str, model: Path, settings: Settings) -> list[Comparison]:
    form = {"type": "json_schema", "json_schema": {"name": "labels", "schema": SCHEMA}}
    edit = chat("", settings.sized(160), continue_final_message=True, add_generation_prompt=False) | {"messages": EDIT}
    prose = {"temperature": 0.7, "seed": 1}
    loads: dict[str, tuple[list[Body], float]] = {
        "an edit of code": ([edit], 1.4),
        "JSON with long keys": ([chat(REVIEW, 200, response_format=form)], 1.3),
        "prose": (essays(1, settings.sized(2 * TOKENS), **prose), 0.97),
        f"prose, {SLOTS} clients": (essays(SLOTS, settings.sized(TOKENS), **prose), 0.97),
    }
    rows = []
    with running(tokenway(model)) as drafting, running(tokenway(model, NO_DRAFTS)) as plain:
        urls = {OURS: drafting, PLAIN: plain}
        for work, (bodies, least) in loads.items():
            samples: dict[str, list[float]] = {name: [] for name in urls}
            bodies = [body | WITH_LOGPROBS for body in bodies]
            for url in urls.values():  # the prompts are then in the cache, so that only decoding is timed
                await send_burst(url, "bench", [body | {"max_tokens": 2} for body in bodies])
            for order in in_turns(list(urls), settings.repeats):
                for name in order:
                    samples[name].append((await send_burst(urls[name], "bench", bodies)).tokens_per_second)
            rows.append(Comparison(f"Drafts on {engine}: {work}", UNIT, samples, [Target(PLAIN, least, at_least=True)]))
    return rows
