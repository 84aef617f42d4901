"""One handler for each kind of API call."""

import asyncio
from contextlib import aclosing

from tokenway.gateway.core.likelihoods import plan_comparison, score_candidates, shared_prompt
from tokenway.gateway.core.model import Model
from tokenway.gateway.core.plan import compiles_grammar, make_plan
from tokenway.gateway.core.run import Generation
from tokenway.gateway.dialects.anthropic import CountTokensBody, TokenCountReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody, LikelihoodsReply
from tokenway.gateway.dialects.models import ModelCard, ModelList
from tokenway.gateway.dialects.shared.writer import GenerationBody
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody, TokenizeReply
from tokenway.gateway.edge.call import Call
from tokenway.gateway.errors import ApiError
from tokenway.gateway.schema import Usage

INLINE_ENTRIES = 1000  # a reply with more logprobs is built on a worker thread, so that other streams keep flowing


async def generate(body_type: type[GenerationBody], call: Call) -> object:
    """Every dialect of generation, streamed or whole."""
    record, exchange = call.record, call.exchange
    body = await call.read(body_type)
    request = record.request = await call.prepare(body.request)
    model = call.model(request.model, embeddings=False)
    if compiles_grammar(request):
        plan = await asyncio.to_thread(make_plan, request, model)
    else:
        plan = await call.prepare(make_plan, request, model)
    generation = Generation(request, model, plan, record.ticket, record.engine_headers)
    await call.reserve(generation.usage.prompt_tokens)
    writer = body.writer(call.context(model, plan.prompts))
    try:
        if not request.stream:
            choices = await generation.whole()
            if sum(len(choice.entries) + len(choice.prompt_scores or ()) for choice in choices) > INLINE_ENTRIES:
                return await asyncio.to_thread(writer.whole, choices, generation.usage)
            return writer.whole(choices, generation.usage)
        exchange.expect_stream(writer.failure)
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                if events := writer.chunk(delta):
                    await exchange.write(events)
        return writer.closing(generation.usage)
    finally:
        if generation.first_token_at:  # a request that no engine served costs its key nothing
            record.first_token, record.usage = generation.first_token_at, generation.usage
            record.finishes = generation.finishes


async def likelihoods(call: Call) -> LikelihoodsReply:
    body = await call.read(LikelihoodsBody)
    model = call.model(body.model, embeddings=False)
    prompt = await call.prepare(lambda: shared_prompt(model, body.model_input(), body.add_special_tokens is not False))
    comparison = await call.prepare(plan_comparison, model, prompt, body.candidates, body.scores_end_of_turn)
    usage = comparison.usage
    await call.reserve(usage.prompt_tokens + usage.completion_tokens)
    try:
        scored = await score_candidates(model, comparison, call.record.ticket, call.record.engine_headers)
    except ApiError as error:
        raise error.renamed({"echo": "model"}) from None
    call.record.usage = usage
    return body.reply(call.context(model, [comparison.prompt]), scored, usage)


async def embeddings(call: Call) -> EmbeddingsReply:
    body = await call.read(EmbeddingsBody)
    model = call.model(body.model, embeddings=True)
    inputs = await call.prepare(
        lambda: [model.prompt(given, "input", add_special_tokens=True).ids for given in body.inputs()]
    )
    tokens = sum(map(len, inputs))
    await call.reserve(tokens)
    vectors = await model.pool.embed(inputs, call.record.engine_headers, call.record.ticket)
    call.record.usage = Usage(prompt_tokens=tokens)
    return body.reply(model.name, vectors, tokens)


async def tokenize(call: Call) -> TokenizeReply:
    body = await call.read(TokenizeBody)
    model = call.model(body.model)
    ids = await call.prepare(model.encode, body.model_input(), add_special_tokens=body.add_special_tokens is not False)
    tokenizer = model.tokenizer
    return await call.prepare(body.reply, ids, tokenizer.spellings, tokenizer.control_ids, model.pool.context_length)


async def count_tokens(call: Call) -> TokenCountReply:
    body = await call.read(CountTokensBody)
    model = call.model(body.model, embeddings=False)
    try:
        return TokenCountReply(len(await call.prepare(lambda: model.encode(body.chat(), add_special_tokens=False))))
    except ApiError as error:
        raise error.renamed(body.FIELD_NAMES) from None


async def detokenize(call: Call) -> DetokenizeReply:
    body = await call.read(DetokenizeBody)
    model = call.model(body.model)
    model.check_ids(body.tokens, "tokens")
    return DetokenizeReply((await call.prepare(model.tokenizer.spell, body.tokens)).decode(errors="replace"))


async def list_models(call: Call) -> ModelList:
    return ModelList([_card(call, name, model) for name, model in call.catalog.visible(call.key).items()])


async def show_model(call: Call) -> ModelCard:
    name = call.path_params["model"]
    return _card(call, name, call.model(name))


def _card(call: Call, name: str, model: Model) -> ModelCard:
    return ModelCard(name, call.catalog.created, model.name, model.pool.context_length)
