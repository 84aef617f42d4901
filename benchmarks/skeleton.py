"""The least that a gateway of tokens must do: `python -m benchmarks.skeleton PORT UPSTREAM`.

It has tokenway's sockets, template, tokenizer and JSON, joined by one function. It has no key, checks, limits, fleet,
failover, stop strings, reasoning, log or metrics, so tuning those can bring tokenway no lower than this.
"""

import os
import sys
from collections.abc import Sequence

import msgspec
import uvicorn
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from tests.support.engines import MODEL, model_folder
from tokenway.backends import EngineSpec, TokenRequest
from tokenway.backends.remote import vllm_tokens, vllm_wire
from tokenway.backends.remote.client import Client, EventSplitter
from tokenway.gateway.dialects.shared.logprobs import encode_chat_logprobs
from tokenway.gateway.edge.connections import Connection
from tokenway.gateway.edge.line import Line
from tokenway.gateway.events import Entry
from tokenway.gateway.schema import Chat, Message
from tokenway.gateway.text.formats.model_format import ModelFormat
from tokenway.gateway.text.loading.model_files import ModelFiles
from tokenway.gateway.text.tokens.detokenizer import Detokenizer

WHOLE_STEP_TOKENS = 16
HEAD = {"id": "chatcmpl-" + "0" * 24, "object": "chat.completion.chunk", "created": 1_800_000_000, "model": MODEL}
CHUNK = (
    b'data: %b,"choices":[{"index":0,"delta":{"content":%%b},"logprobs":%%b,"finish_reason":%%b}]}\n\n'
    % encode(HEAD)[:-1]
)


class Body(msgspec.Struct):
    messages: Sequence[Message]
    max_tokens: int
    stream: bool = False
    top_logprobs: int | None = None


class Skeleton:
    def __init__(self, upstream: str) -> None:
        files = ModelFiles(str(model_folder()))
        self._tokenizer, self._format = files.tokenizer, ModelFormat(files.tokenizer, files.templates(None))
        self._client = Client(EngineSpec(model=MODEL, vocabulary=files.tokenizer, url=upstream))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw, more = b"", True
        while more:
            message = await receive()
            raw, more = raw + message["body"], message["more_body"]
        body, tokenizer, line = msgspec.json.decode(raw, type=Body), self._tokenizer, Line.of(scope)
        count, interval = body.top_logprobs, 1 if body.stream else WHOLE_STEP_TOKENS
        ids = tokenizer.encode(self._format.render(Chat(body.messages)).text, cache_salt="")
        sampling = {"max_tokens": body.max_tokens, "logprobs": count, "logit_bias": None, "stream_interval": interval}
        request = TokenRequest(prompt=ids, max_tokens=body.max_tokens)
        reply = await self._client.send(vllm_wire.GENERATE, vllm_tokens.stream_body(MODEL, ids, request, sampling))
        splitter, detokenizer, text = EventSplitter(), Detokenizer(tokenizer.bytes_of), ""
        start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
        if body.stream:
            await send(start)
        while data := await reply.read():
            for event in splitter.feed(data):
                for choice in () if event == b" [DONE]" else vllm_wire.decode_chunk(event).choices:
                    piece, logprobs = detokenizer.add_all(choice.token_ids), b"null"
                    if count and choice.logprobs:
                        entries = [Entry(choice.token_ids[0], choice.logprobs.scores(count)[0], 0)]
                        logprobs = encode_chat_logprobs(entries, tokenizer.token_json, count)
                    if not body.stream:
                        text += piece
                    elif not (line and line.write_chunk(chunk := CHUNK % (encode(piece), logprobs, b"null"))):
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        reply.release()
        if body.stream:
            last = CHUNK % (b'""', b"null", b'"length"') + b"data: [DONE]\n\n"
        else:
            last = encode({**HEAD, "choices": [{"message": {"content": text}, "finish_reason": "length"}]})
            await send(start)
        await send({"type": "http.response.body", "body": last})


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    quiet = {"access_log": False, "proxy_headers": False, "lifespan": "off", "backlog": 4096, "timeout_keep_alive": 650}
    uvicorn.run(Skeleton(sys.argv[2]), port=int(sys.argv[1]), loop="uvloop", http=Connection, **quiet)
