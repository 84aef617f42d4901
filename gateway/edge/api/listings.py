"""The routes that ask no engine: what each is given, and those for models and stored responses."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Raw, Struct

from tokenway.gateway.access import Identity
from tokenway.gateway.core import Catalog, ServedModel
from tokenway.gateway.dialects.models import ModelCard, ModelList
from tokenway.gateway.dialects.responses import DeletedResponse
from tokenway.gateway.dialects.tokens import TokenizerInfo
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.errors import NotFoundError, bad_field
from tokenway.gateway.storage import ResponseStore

if TYPE_CHECKING:
    from tokenway.gateway.database import Database


class Lookup(Struct, frozen=True):
    """What such a route is given: who asks, and for what."""

    gateway: Gateway
    identity: Identity
    responses: ResponseStore
    parameters: Mapping[str, str]  # of the path and the query
    query: Sequence[tuple[str, str]] = ()  # where a parameter may come more than once
    body: bytes = b""

    @property
    def database(self) -> "Database":
        if self.gateway.database is None:
            raise NotFoundError("this server has no database: set server.database_url", code="no_database")
        return self.gateway.database

    @property
    def catalog(self) -> Catalog:
        return self.gateway.catalog

    def model(self) -> ServedModel:
        return self.catalog.find(self.parameters.get("model"), self.identity.models)


Listing = Callable[[Lookup], Awaitable[object]]


async def list_models(lookup: Lookup) -> ModelList:
    visible = lookup.catalog.visible(lookup.identity.models)
    return ModelList([_card(lookup.catalog, name, model) for name, model in visible.items()])


async def show_model(lookup: Lookup) -> ModelCard:
    return _card(lookup.catalog, lookup.parameters["model"], lookup.model())


async def show_tokenizer(lookup: Lookup) -> TokenizerInfo:
    model = lookup.model()
    special = model.tokenizer.special_tokens
    template = model.format.template
    return TokenizerInfo(
        tokenizer_class="PreTrainedTokenizerFast",  # transformers' name for one that the `tokenizers` library runs
        bos_token=special.get("bos_token"),
        eos_token=special.get("eos_token"),
        pad_token=special.get("pad_token"),
        unk_token=special.get("unk_token"),
        model_max_length=model.fleet.context_length,
        chat_template=template.source if template else None,
    )


async def show_response(lookup: Lookup) -> Raw:
    if lookup.parameters.get("stream") == "true":
        raise bad_field("stream", "is not supported: a stored response comes whole", code="unsupported")
    return await lookup.responses.response(lookup.parameters["response_id"])


async def delete_response(lookup: Lookup) -> DeletedResponse:
    await lookup.responses.delete(lookup.parameters["response_id"])
    return DeletedResponse(lookup.parameters["response_id"])


def _card(catalog: Catalog, name: str, model: ServedModel) -> ModelCard:
    return ModelCard(
        id=name,
        created=catalog.created,
        root=model.name,
        task=model.task,
        idle=model.fleet.is_idle,
        max_model_len=model.fleet.context_length,
        input_modalities=["text", "image"] if model.may_see else ["text"],
        fingerprint=model.fingerprint,
    )
