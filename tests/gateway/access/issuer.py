import json
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa


def new_signing_key(algorithm="RS256"):
    return rsa.generate_private_key(65537, 2048) if algorithm == "RS256" else ec.generate_private_key(ec.SECP256R1())


class Issuer:
    """An OpenID Connect issuer on loopback."""

    def __init__(self):
        self.url = ""
        self.keys = {"first": new_signing_key()}  # those that it publishes, by id
        self.fetches = 0
        self.is_down = False

    def token(self, *, kid="first", key=None, algorithm="RS256", **changes):
        claims = {"iss": self.url, "aud": "tokenway", "sub": "ada", "groups": ["search"], "exp": time.time() + 600}
        claims = {name: value for name, value in (claims | changes).items() if value is not None}
        key = None if algorithm == "none" else key or self.keys[kid]
        return jwt.encode(claims, key, algorithm, headers={"kid": kid})

    def document(self, path):
        if path == "/.well-known/openid-configuration":
            return {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.fetches += 1
        return {"keys": [_published(key) | {"kid": kid} for kid, key in self.keys.items()]}


def _published(key):
    algorithm = jwt.get_algorithm_by_name("RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256")
    return algorithm.to_jwk(key.public_key(), as_dict=True)


@contextmanager
def running_issuer():
    issuer = Issuer()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if issuer.is_down else 200)
            self.end_headers()
            self.wfile.write(json.dumps(issuer.document(self.path)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        issuer.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield issuer
        finally:
            server.shutdown()
