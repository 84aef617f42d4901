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
MAX_TEXT_CHARACTERS = 4 * 2**20  # in one prompt, or 8 for each token of a longer context
MAX_COUNTED_TOKENS = 2**20  # a longer prompt is not even counted if it cannot fit the context
MAX_SPELLED_BYTES = 16 * 2**20  # by /detokenize
MAX_REQUEST_TOKENS = 4 * 2**20  # in all the prompts of a batch
MAX_ENTRIES = 2**21  # in a whole reply: one for each token, and one for each of its alternatives
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 * 2**20  # of all the files in a request
MAX_IMAGE_PIXELS = 50_000_000
MAX_REQUEST_PIXELS = 150_000_000
MAX_RESTORING_CHARACTERS = 2**27  # rendered to find the earlier answers of a rollout
MAX_VALUES = 2**21  # in a body's JSON
MAX_STRINGS = 2**19  # with the keys of objects
MAX_CONTAINERS = 2**17  # arrays and objects
MAX_RECALLED_BYTES = 64 * 2**20  # of stored items that one request refers to
