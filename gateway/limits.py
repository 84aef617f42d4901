"""Caps on what one request may hold. Each is well above real use."""

MAX_NESTING = 64  # levels in a schema, a call's arguments or a template variable
MAX_MESSAGES = 10_000
MAX_CHOICES = 128  # `n`
MAX_PROMPTS = 2_048  # in one batch, and also prompts times `n`
MAX_STOPS = 64
MAX_STOP_LENGTH = 1_000
MAX_LISTED_TOKENS = 4_096  # in `logit_bias` or `stop_token_ids`
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 512
MAX_CANDIDATES = 256
MAX_COUNTED_CHARACTERS = 4 * 2**20  # a longer text is not even counted if it cannot fit the context
MAX_RECALLED_BYTES = 64 * 2**20  # of stored items that one request refers to
