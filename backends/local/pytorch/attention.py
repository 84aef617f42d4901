"""Attention for a batch of sequences packed into one row, over a pool of KV cells.

transformers lets a caller supply both the attention function and the mask builder. The builder here hands the
model's own rule (causal, sliding window) through to the attention function, which applies it to each sequence's true
positions. Everything else in the model treats tokens one by one, and needs no change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tokenway.backends.local.model import Span

IMPLEMENTATION = "tokenway"
MAX_GROUP_CELLS = 1 << 16  # bounds the copy that a group's keys are gathered into
CHEAP_PADDING = {"cpu": 64, "cuda": 4096}  # cells that cost about as much as one more call does

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # may (batch, head, query position) see key position?


def upload(values: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int64)).to(device, non_blocking=True)


class Pool:
    """Keys and values of every cell. A layer's shapes are learnt from its first call."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def bytes_per_cell(self) -> int:
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self.layers)

    def store(self, layer: int, cells: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes (tokens, heads, width), and returns the layer's whole pool."""
        if layer == len(self.layers):
            keys, values = (new.new_empty(self._cells, *new.shape[1:]) for new in (key, value))
            self.layers.append((keys, values))
        keys, values = self.layers[layer]
        return keys.index_copy_(0, cells, key), values.index_copy_(0, cells, value)


class Group:
    """Spans that attend in one call: a chunk of a prompt alone, or single tokens of sequences of like length."""

    def __init__(self, spans: Sequence[Span], first_row: int, device: torch.device) -> None:
        self.size, self.length = len(spans), max(span.end for span in spans)
        self.rows = slice(first_row, first_row + sum(len(span.ids) for span in spans))
        cells = np.empty((self.size, self.length), np.int64)
        for padded, span in zip(cells, spans, strict=True):
            # A sequence is padded with its own cell: masking would not hide a NaN in somebody else's.
            padded[: span.end], padded[span.end :] = span.cells, span.cells[0]
        self.cells = upload(cells.ravel(), device)
        self._positions = upload([range(span.start, span.end) for span in spans], device)
        self._is_image = spans[0].image is not None
        self._masks: dict[Rule, Tensor] = {}

    def gather(self, pool: Tensor) -> Tensor:
        return pool.index_select(0, self.cells).view(self.size, self.length, *pool.shape[1:]).transpose(1, 2)

    def mask(self, rule: Rule, dtype: torch.dtype) -> Tensor:
        if rule not in self._masks:
            queries = self._positions[:, None, :, None]
            keys = torch.arange(self.length, device=queries.device)
            zero = queries.new_zeros(())
            visible = rule(zero, zero, queries, keys)
            if not self._is_image:  # in some models, such as Gemma 3, an image's tokens see its later ones
                visible = visible & (keys <= queries)
            self._masks[rule] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks[rule]


class Batch:
    def __init__(self, spans: Sequence[Span], pool: Pool, device: torch.device) -> None:
        self.pool = pool
        self.layer = 0  # counts calls, since not every attention module knows its own index
        self.spans: list[Span] = []  # in the order of the packed row
        self.groups: list[Group] = []
        row = 0
        for members in grouped(spans, CHEAP_PADDING.get(device.type, CHEAP_PADDING["cuda"])):
            self.spans += members
            self.groups.append(Group(members, row, device))
            row = self.groups[-1].rows.stop
        self.new_cells = upload(np.concatenate([span.cells[span.start :] for span in self.spans]), device)


def grouped(spans: Sequence[Span], cheap_padding: int) -> Iterator[list[Span]]:
    yield from ([span] for span in spans if len(span.ids) > 1)
    group: list[Span] = []
    for span in sorted((span for span in spans if len(span.ids) == 1), key=lambda span: -span.end):
        if group and (group[0].end - span.end > cheap_padding or group[0].end * len(group) > MAX_GROUP_CELLS):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


current_batch: ContextVar[Batch] = ContextVar("current_batch")


class Mask(Struct):
    """Travels through the model in place of a mask tensor."""

    rule: Rule


def build_mask(*, mask_function: Rule, **_: Any) -> Mask:
    return Mask(mask_function)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"attention with {name}")  # fails the trial, so the plain path serves the model
    batch = current_batch.get()
    keys, values = batch.pool.store(batch.layer, batch.new_cells, key[0].transpose(0, 1), value[0].transpose(0, 1))
    batch.layer += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    queries = torch.unflatten(query[0], 0, (key.shape[1], -1))  # (KV heads, query heads for each, tokens, width)
    outputs = []
    for group in batch.groups:
        q, k, v = queries[:, :, group.rows], group.gather(keys), group.gather(values)
        mask = group.mask(attention_mask.rule, query.dtype)
        # Either way a KV head serves its query heads without being copied for each.
        if q.shape[2] == group.size:
            sinks = None if s_aux is None else s_aux.view(1, *q.shape[:2], 1)
            outputs.append(weigh(q.permute(2, 0, 1, 3), k, v, mask, scale, softcap, sinks))
        else:
            sinks = None if s_aux is None else s_aux.view(*q.shape[:2], 1, 1)
            k, v = (part.transpose(0, 1).expand(-1, q.shape[1], -1, -1) for part in (k, v))
            outputs.append(weigh(q, k, v, mask, scale, softcap, sinks).permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)[None].contiguous(), None


def weigh(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype) @ v


def set_text_attention(network: PreTrainedModel, implementation: str) -> None:
    """A vision tower keeps the attention that it has."""
    config: Any = network.config
    text = config.get_text_config()
    names = [name for name in config.sub_configs if getattr(config, name) is text]
    network.set_attn_implementation(dict.fromkeys(["", *names], implementation) if names else implementation)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, build_mask)
