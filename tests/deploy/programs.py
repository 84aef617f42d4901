"""The real programs that read deploy/. Every server here listens on loopback only."""

import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import yaml

from tests.support.engines import free_port
from tests.support.gateway import wait_for
from tests.support.tools import cached, conda_bin, run

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
OVERLAYS = [DEPLOY / "kubernetes/base", *sorted((DEPLOY / "kubernetes/overlays").iterdir())]


def kubernetes_bin():
    return conda_bin("kubernetes", "kubernetes-server", "kubernetes-client", "etcd", "kustomize")


def prometheus_bin():
    """From Debian, since conda-forge's package has no promtool. It is unpacked and not installed."""

    def build(folder):
        folder.mkdir()
        download = "apt-get download prometheus"
        unpack = f'cd "$0" && ({download} || (apt-get update && {download})) && dpkg -x *.deb . && rm *.deb'
        run("sh", "-c", unpack, folder)

    return cached("prometheus-debian", "prometheus", build) / "usr/bin"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def built(overlay):
    return list(yaml.safe_load_all(output_of(kubernetes_bin() / "kustomize", "build", overlay)))


def status_of(url, **options):
    try:
        return httpx.get(url, trust_env=False, verify=False, timeout=30, **options).status_code
    except httpx.TransportError:
        return None


@contextmanager
def running(command, ready_url, *, headers=None, **options):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            wait_for(
                lambda: process.poll() is not None or status_of(ready_url, headers=headers) == 200, command[0], 400
            )
            if process.poll() is not None:
                log.seek(0)
                raise AssertionError(log.read()[-4000:].decode(errors="replace"))
            yield process
        finally:
            process.kill()
            process.wait()


@contextmanager
def cluster(folder):
    """An API server without nodes or controllers. Yields a function that runs kubectl on it."""
    programs, port = kubernetes_bin(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    output_of("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = [programs / "etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    server = [
        programs / "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=test",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
        "--disable-admission-plugins=ServiceAccount",  # a controller would make the default one
    ]
    url = f"https://127.0.0.1:{port}"

    def kubectl(*args, objects=()):
        command = [programs / "kubectl", f"--server={url}", "--token=test-token", "--insecure-skip-tls-verify"]
        command += ["--kubeconfig=/dev/null", f"--cache-dir={folder}/cache", "--warnings-as-errors", *args]
        return output_of(*command, input=yaml.safe_dump_all(objects), env={})

    with (
        running(etcd, f"{store}/health", env={}),
        running(server, f"{url}/readyz", headers={"authorization": "Bearer test-token"}, env={}),
    ):
        yield kubectl
