"""A thinking block's signature. It proves nothing: it carries the text of a block that was asked for without it."""

from base64 import b64decode, b64encode

from tokenway.gateway.errors import bad_field

_PREFIX = "tokenway:"


def sign(omitted: str) -> str:
    return _PREFIX + b64encode(omitted.encode()).decode()


def omitted_text(signature: str, param: str) -> str:
    """Empty for another server's signature, which cannot be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise bad_field(param, "has been altered: send the block back as it came") from None
