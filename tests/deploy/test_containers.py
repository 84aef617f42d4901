"""The containers' command lines, configs and probes, on the real programs.

Only the model, the device, folders and addresses are changed.
"""

import grp
import json
import os
import pwd
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import yaml

from tests.deploy.programs import DEPLOY, OVERLAYS, ROOT, built, output_of, running, status_of
from tests.gateway.access.valkey_server import valkey_server
from tests.gateway.edge.telemetry.watching import ask, config, engine, page_with, stream
from tests.support.engines import (
    MODEL,
    QUIET_THREADS,
    free_port,
    gguf_file,
    llama_bin,
    model_folder,
    serve,
    vllm_python,
)
from tests.support.gateway import TOKENWAY, gateway, wait_for
from tests.support.tools import conda_bin
from tokenway.gateway.edge.gateway import CLOSING_SECONDS

pytestmark = pytest.mark.outside
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
KEY = "secret-of-alice"


def pod_of(overlay, name):
    [spec] = [
        it["spec"] for it in built(overlay) if it["metadata"]["name"] == name and "template" in it.get("spec", {})
    ]
    return spec["template"]["spec"]


def swapped(args, swaps):
    assert swaps.keys() <= set(args)
    return [str(swaps.get(arg, arg)) for arg in args]


def probe_urls(container, port):
    probes = {kind: container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")}
    assert {probe["port"] for probe in probes.values()} == {"http"}
    return {kind: f"http://127.0.0.1:{port}{probe['path']}" for kind, probe in probes.items()}


def declared_port(container, name):
    return next(port["containerPort"] for port in container["ports"] if port["name"] == name)


@pytest.fixture(scope="module")
def llama_server_pod():
    [container] = pod_of(DEPLOY / "kubernetes/overlays/llama-cpp", "llama-server")["containers"]
    args, port = container["args"], free_port()
    swaps = {"--hf-repo": "--model", args[args.index("--hf-repo") + 1]: gguf_file("q8_0")}
    swaps |= {"0.0.0.0": "127.0.0.1", str(declared_port(container, "http")): port}
    command = [llama_bin() / "llama-server", *swapped(args, swaps), "--threads", "1", "--poll", "0"]
    with serve(command, port, QUIET_THREADS) as server:
        assert {status_of(url) for url in probe_urls(container, port).values()} == {200}
        yield server


@contextmanager
def valkey_pod(folder, port):
    """Yields its URL."""
    [container] = pod_of(OVERLAYS[0], "valkey")["containers"]
    swaps = {"0.0.0.0": "127.0.0.1", str(declared_port(container, "valkey")): port, "/data": folder}
    with valkey_server(port, swapped(container["args"], swaps)) as server:
        yield server.url


@contextmanager
def container_running(args, folder, engines, redis_url=None, **environment):
    """Checks the config in `folder` as it is, then serves it. Yields the process, its port and its metrics port."""
    path, port, metrics_port = folder / "tokenway.yaml", free_port(), free_port()
    env = os.environ | QUIET_THREADS | environment
    assert "is valid" in output_of(TOKENWAY, "check", path, env=env)
    settings = yaml.safe_load(path.read_text().replace("device: cuda", "device: cpu"))
    settings["server"]["metrics_port"] = metrics_port
    assert ("redis_url" in settings["server"]) == bool(redis_url)
    settings["server"]["redis_url"] = redis_url
    [model] = settings["models"]
    model["source"] = str(model_folder())
    for replica in model.get("replicas", []):
        replica |= {"url": engines[replica["backend"]].url} if "url" in replica else {}
    path.write_text(yaml.safe_dump(settings))
    args = swapped(args, {"/etc/tokenway/tokenway.yaml": path, "0.0.0.0": "127.0.0.1"})
    with running([TOKENWAY, *args, "--port", str(port)], f"http://127.0.0.1:{port}/ready", env=env) as process:
        process.url = f"http://127.0.0.1:{port}"
        yield process, port, metrics_port


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)
def test_the_gateways_pod_serves_passes_its_probes_and_drains_in_time(overlay, llama_server_pod, tmp_path):
    pod = pod_of(overlay, "tokenway")
    [container] = pod["containers"]
    [text] = [it["data"]["tokenway.yaml"] for it in built(overlay) if "tokenway.yaml" in it.get("data", {})]
    settings = yaml.safe_load(text)
    timing = settings["server"]
    needed = container["lifecycle"]["preStop"]["sleep"]["seconds"] + timing["drain_delay"] + timing["grace_period"]
    assert needed + CLOSING_SECONDS < pod["terminationGracePeriodSeconds"]
    assert declared_port(container, "metrics") == timing["metrics_port"]
    assert container["args"][-2:] == ["--port", str(declared_port(container, "http"))]

    (tmp_path / "tokenway.yaml").write_text(text.replace("drain_delay: 5", "drain_delay: 600"))  # however slow we are
    (tmp_path / "api-key").write_text(KEY)
    with engine() as fake, valkey_pod(tmp_path, free_port()) as redis_url:
        engines = {"vllm": fake, "llama-server": llama_server_pod}
        with container_running(container["args"], tmp_path, engines, redis_url) as (server, port, metrics_port):
            probes = probe_urls(container, port)
            assert {status_of(url) for url in probes.values()} == {200}
            assert ask(server).json()["usage"]["completion_tokens"]
            assert ask(server, key="nobody").status_code == 401
            page_with(f"http://127.0.0.1:{metrics_port}", "replica_up", len(settings["models"][0]["replicas"]))
            if overlay.name == "vllm":
                fake.fail_with = 500  # so the CPU tier answers below
            server.terminate()
            wait_for(lambda: status_of(probes["readiness"]) == 503, "readiness to fail")
            assert status_of(probes["liveness"]) == 200
            assert ask(server).status_code == 200


def test_a_stored_response_outlives_the_gateways_pod_and_valkeys(tmp_path):
    port, previous = free_port(), None
    with engine() as fake:
        for _ in range(2):
            with valkey_pod(tmp_path, port) as url:
                settings = config({"a": fake}) | {"server": {"redis_url": url}}
                with gateway(config=settings) as server:
                    previous = respond(server.url, previous)


def test_vllm_knows_the_flags_of_its_pod():
    [container] = pod_of(DEPLOY / "kubernetes/overlays/vllm", "vllm")["containers"]
    program = (
        "import sys\n"
        "from vllm.entrypoints.cli.serve import ServeSubcommand\n"
        "from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
        "parser = FlexibleArgumentParser()\n"
        "ServeSubcommand().subparser_init(parser.add_subparsers())\n"
        "print(parser.parse_args(sys.argv[1:]).port)"
    )
    said = output_of(vllm_python(), "-c", program, *container["command"][1:], *container["args"])
    assert said.split()[-1] == str(declared_port(container, "http"))


def test_compose_reads_its_file_and_its_gateway_serves(tmp_path):
    compose = [
        conda_bin("compose", "docker-compose") / "docker-compose",
        "-f",
        DEPLOY / "compose/compose.yaml",
        "config",
    ]
    assert b"TOKENWAY_API_KEY" in subprocess.run(compose, env={}, capture_output=True).stderr
    services = json.loads(output_of(*compose, "--format=json", env={"TOKENWAY_API_KEY": KEY}))["services"]
    mounts = {
        it["target"]: it["source"] for each in services.values() for it in each["volumes"] if it["type"] == "bind"
    }
    assert all(map(os.path.exists, mounts.values()))
    ours = services["tokenway"]
    assert f" AS {ours['build']['target']}\n" in DOCKERFILE
    folder = shutil.copytree(mounts["/etc/tokenway"], tmp_path / "config")
    assert MODEL in (folder / "tokenway.yaml").read_text()
    with container_running(ours["command"], folder, {}, TOKENWAY_API_KEY=KEY) as (server, _, _):
        assert ask(server).json()["usage"]["completion_tokens"]


def test_the_gateway_images_steps_install_a_working_gateway_without_torch(tmp_path):
    context, prefix = tmp_path / "src", tmp_path / "opt"
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    stage = DOCKERFILE.partition("AS build-gateway\n")[2].partition("\nFROM ")[0]
    for step in re.findall(r"^RUN (.*)", stage, re.MULTILINE):
        step = step.replace("/opt/tokenway", str(prefix)).replace("python -m", f"{sys.executable} -m")
        output_of("sh", "-c", step, cwd=context)
    shutil.rmtree(context)

    installed = output_of(prefix / "bin/pip", "freeze")
    assert "opentelemetry-sdk==" in installed
    assert not re.search("^(torch|transformers|nvidia)", installed, re.MULTILINE)
    with (
        engine() as fake,
        gateway(config=config({"a": fake}), command=[prefix / "bin/tokenway"], cwd=tmp_path) as server,
    ):
        assert ask(server).json()["usage"]["completion_tokens"] == 8
        assert server.http.get("/").status_code == 200


def respond(url, previous):
    """Stores a response that goes on from `previous`, and gives its id."""
    body = {"input": "Hello", "max_output_tokens": 16, "previous_response_id": previous}
    reply = httpx.post(f"{url}/v1/responses", json=body, headers={"x-api-key": KEY}, trust_env=False, timeout=60)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


@contextmanager
def shipped_nginx(folder, first_port, second_port):
    port = free_port()
    site = (DEPLOY / "nginx/tokenway.conf").read_text()
    ports = {":8000;": f":{first_port};", ":8001;": f":{second_port};", " 8080;": f" 127.0.0.1:{port};"}
    assert all(old in site for old in ports)
    site = re.sub("|".join(ports), lambda old: ports[old[0]], site)
    folders = "".join(f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    user = f"user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
    (folder / "nginx.conf").write_text(user + main)
    command = [conda_bin("nginx", "nginx") / "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with serve(command, port) as proxy:
        yield proxy


def test_the_nginx_example_streams_hides_metrics_and_passes_over_a_gateway_that_is_down(tmp_path):
    with (
        engine(0.01) as fake,
        gateway(config=config({"a": fake})) as server,
        shipped_nginx(tmp_path, free_port(), server.port) as proxy,
    ):
        assert status_of(f"{proxy.url}/metrics") == 404
        large = httpx.post(f"{proxy.url}/tokenize", content=b" " * 2**21, trust_env=False, timeout=60)
        assert large.status_code == 401, "nginx's own limit is 1 MiB"
        with stream(proxy, max_tokens=8000) as events:
            next(events)
            assert fake.stats.running == 1
        wait_for(lambda: fake.stats.cancelled, "the client's leaving to reach the engine")


def test_a_conversation_goes_on_across_the_gateways_of_the_nginx_example(tmp_path):
    settings = yaml.safe_load((DEPLOY / "nginx/tokenway.yaml").read_text())
    with engine() as fake, valkey_server() as valkey:
        assert settings["server"]["redis_url"].startswith("redis://127.0.0.1:")
        settings["server"]["redis_url"] = valkey.url
        settings["models"][0] |= {"source": MODEL, "replicas": [{"backend": "vllm", "url": fake.url}]}
        with (
            gateway(config=settings, env=os.environ | {"TOKENWAY_API_KEY": KEY}) as first,
            gateway(config=settings, env=os.environ | {"TOKENWAY_API_KEY": KEY}) as second,
            shipped_nginx(tmp_path, first.port, second.port) as proxy,
        ):
            previous = None
            for _ in range(6):
                previous = respond(proxy.url, previous)
            for server in (first, second):
                wait_for(lambda server=server: "/v1/responses" in server.output, "each gateway to have had a turn")


def test_gateways_without_keys_serve_behind_the_nginx_example_and_refuse_other_sites(tmp_path):
    with (
        engine() as fake,
        gateway(config=config({"a": fake}) | {"keys": []}) as server,
        shipped_nginx(tmp_path, server.port, server.port) as proxy,
    ):
        url, named = f"{proxy.url}/v1/models", {"host": "llm.example:8080"}
        assert status_of(url, headers=named) == 200
        assert status_of(url, headers=named | {"origin": "http://llm.example:8080"}) == 200
        assert status_of(url, headers=named | {"origin": "http://other.example"}) == 403


def test_the_cuda_image_finds_gkes_driver_and_has_a_compiler_for_triton():
    stage = DOCKERFILE.partition("FROM runtime AS cuda\n")[2].partition("\nFROM ")[0]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in stage
    assert {"gcc", "libc6-dev"} <= set(re.search("apt-get install (.*?)&&", stage)[1].split())
