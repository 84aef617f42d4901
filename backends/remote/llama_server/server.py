"""What the gateway knows of one llama-server, and the checks on connecting that find it out."""

import asyncio

from tokenway.backends.causes import Cause
from tokenway.backends.interface import Capabilities, SetupError
from tokenway.backends.remote.engine import RemoteEngine
from tokenway.backends.remote.images import MANY_IMAGES
from tokenway.backends.remote.llama_server import wire
from tokenway.backends.remote.llama_server.hidden_tokens import HiddenTokens
from tokenway.backends.remote.llama_server.privacy import OwnPrefixes
from tokenway.backends.remote.llama_server.prompt import SAMPLE, PromptSpeller


class Server:
    """What all requests to one server share. `inspect` fills it in."""

    logit_count: int
    hidden: HiddenTokens
    speller: PromptSpeller  # only if the model sees

    def __init__(self, engine: RemoteEngine) -> None:
        self.engine = engine
        self.vocabulary = engine.spec.vocabulary
        self.own_prefixes = OwnPrefixes()

    async def inspect(self) -> Capabilities:
        """Checks the server's model, and reads its limits."""
        props = await self.engine.call("/props", None, wire.Props)
        models = await self.engine.call("/v1/models", None, wire.Models)
        [card] = models.data
        self._check_name(card)
        self.logit_count = card.meta.n_vocab
        self.own_prefixes = OwnPrefixes()  # it may have started again, with an empty cache
        await self.engine.check_vocabulary("content", self.logit_count)
        self.hidden = await asyncio.to_thread(HiddenTokens, self.vocabulary)
        if props.modalities.vision:
            sample = await self.engine.call("/tokenize", {"content": SAMPLE, "add_special": True}, wire.Tokenized)
            self.speller = PromptSpeller(self.vocabulary, sample.tokens)
        return Capabilities(
            context_length=props.default_generation_settings.n_ctx,
            max_concurrency=props.total_slots,
            max_images=MANY_IMAGES if props.modalities.vision else 0,
            constraints=frozenset({"json_schema", "choice"}),
            separates_caches=True,
        )

    def _check_name(self, card: wire.ModelCard) -> None:
        """Refuses a `served_name` that is not the model's. The server itself would answer to any."""
        name = self.engine.served_name
        if name and name not in (card.id, *card.aliases):
            remedy = f"the engine has no model named {name!r}: it serves {card.id}, so remove served_name"
            raise SetupError(remedy, cause=Cause.UNKNOWN_MODEL)
