"""llama-cpp-python's own server, with the /health route that it lacks. Runs in that peer's environment."""

import argparse

import uvicorn
from llama_cpp.server.app import create_app
from llama_cpp.server.cli import add_args_from_model, parse_model_from_args
from llama_cpp.server.settings import ModelSettings, ServerSettings, Settings

parser = argparse.ArgumentParser()
add_args_from_model(parser, Settings)
args = parser.parse_args()
server = parse_model_from_args(ServerSettings, args)
app = create_app(server_settings=server, model_settings=[parse_model_from_args(ModelSettings, args)])
app.add_api_route("/health", lambda: "ok")
uvicorn.run(app, host=server.host, port=server.port)
