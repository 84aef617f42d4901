"""Builds BPE tokenizers from a bare vocabulary, for the files that are not tokenizer.json."""

from collections.abc import Iterable, Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenway.gateway.text.loading.splitting import Splitting

Merges = list[tuple[str, str]]


def byte_level(ids: dict[str, int], merges: Merges, splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits(splitting.patterns), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(
    ids: dict[str, int], merges: Merges, unknown: str | None, *, adds_space: bool, splitting: Splitting | None = None
) -> Tokenizer:
    """Pieces are characters, with ▁ for a space. A character that has no piece is spelled in bytes."""
    whole_words = bool(splitting and splitting.whole_words)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True, ignore_merges=whole_words)
    tokenizer = Tokenizer(model)
    prefix = [normalizers.Prepend("▁")] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    if splitting:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits(splitting.patterns))
    unprefix = [decoders.Strip(" ", left=1)] if adds_space else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    return tokenizer


def splits(patterns: Iterable[str]) -> list[pre_tokenizers.Split]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def merges_by_rank(pieces: Iterable[str], ids: Mapping[str, int]) -> Merges:
    """Every way to make each piece from two others. tiktoken joins the neighbours that make the earliest piece."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def merges_by_score(scores: Mapping[str, float], ids: Mapping[str, int]) -> Merges:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    return merges_by_rank(sorted(scores, key=lambda piece: (-scores[piece], -len(piece))), ids)


def frame_documents(tokenizer: Tokenizer, opening: Sequence[int], closing: Sequence[int]) -> None:
    """Sets the ids that go around a text when special tokens are asked for: BOS and EOS, or none."""
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["opening", "$A", "closing"],
        special_tokens=[
            {"id": name, "ids": frame, "tokens": [tokenizer.id_to_token(i) for i in frame]}
            for name, frame in (("opening", opening), ("closing", closing))
        ],
    )
