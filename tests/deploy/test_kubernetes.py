"""What a real API server makes of the manifests."""

import copy
import shutil

import pytest
import yaml

from tests.deploy.programs import DEPLOY, OVERLAYS, built, cluster

pytestmark = pytest.mark.outside
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)

# Other projects own these kinds. Their stand-ins have no schema.
CUSTOM_KINDS = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
]


def stand_in(group, version, kind):
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as kubectl:
        kubectl("create", "-f-", objects=[stand_in(*kind) for kind in CUSTOM_KINDS])
        kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        kubectl("apply", "-f", DEPLOY / "kubernetes/base/namespace.yaml")
        yield kubectl


def of_kind(objects, *kinds):
    return [it for it in objects if it["kind"] in kinds]


def pods_of(objects):
    """As their controllers would make them: Pod Security is enforced on pods alone."""
    for workload in of_kind(objects, "Deployment", "StatefulSet"):
        pod = copy.deepcopy(workload["spec"]["template"])
        pod["metadata"] |= {"name": workload["metadata"]["name"], "namespace": workload["metadata"]["namespace"]}
        for claim in workload["spec"].get("volumeClaimTemplates", []):
            name = claim["metadata"]["name"]
            pod["spec"].setdefault("volumes", []).append({"name": name, "persistentVolumeClaim": {"claimName": name}})
        yield {"apiVersion": "v1", "kind": "Pod", **pod}


@each_overlay
def test_it_is_accepted_and_so_are_its_pods(kubectl, overlay):
    objects = [*built(overlay), *pods_of(built(overlay))]
    accepted = kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", objects=objects)
    assert len(accepted.splitlines()) == len(objects)
    assert "pod/tokenway" in accepted


def test_kubectl_alone_applies_an_overlay_with_an_image_and_routes(kubectl, tmp_path):
    overlay = shutil.copytree(DEPLOY, tmp_path / "deploy") / "kubernetes/overlays/vllm"
    settings = yaml.safe_load((overlay / "kustomization.yaml").read_text())
    settings["components"] += ["../../components/ingress", "../../components/http-route"]
    settings["images"][0]["newName"] = "example.com/mine"
    (overlay / "kustomization.yaml").write_text(yaml.safe_dump(settings))
    kubectl("apply", "-k", overlay)
    assert "example.com/mine:" in kubectl(
        "get", "-n", "tokenway", "-o", "yaml", "deployment,ingress,httproute", "tokenway"
    )


def test_the_checks_can_fail(kubectl):
    pod = next(pods_of(built(OVERLAYS[0])))
    pod["spec"]["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0}
    with pytest.raises(AssertionError, match='forbidden: violates PodSecurity "restricted'):
        kubectl("create", "--dry-run=server", "-f-", objects=[pod])
    pod = next(pods_of(built(OVERLAYS[0])))
    pod["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(AssertionError, match="unknown field"):
        kubectl("create", "--dry-run=server", "--validate=strict", "-f-", objects=[pod])


@each_overlay
def test_its_parts_name_each_other(overlay):
    """An API server accepts a selector that matches nothing."""
    objects = built(overlay)
    pods = list(pods_of(objects))
    services = {it["metadata"]["name"]: it for it in of_kind(objects, "Service")}

    def selected(labels):
        [pod] = [pod for pod in pods if labels.items() <= pod["metadata"]["labels"].items()]
        return {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}

    assert {it["metadata"].get("namespace") for it in objects if it["kind"] != "Namespace"} == {"tokenway"}
    for service in services.values():
        ports = selected(service["spec"]["selector"])
        assert all(ports[port["targetPort"]] == port["port"] for port in service["spec"]["ports"])
    for budget in of_kind(objects, "PodDisruptionBudget"):
        assert selected(budget["spec"]["selector"]["matchLabels"])
    for policy in of_kind(objects, "NetworkPolicy"):
        opened = {port["port"] for rule in policy["spec"]["ingress"] for port in rule["ports"]}
        assert opened == selected(policy["spec"]["podSelector"]["matchLabels"]).keys()
    for monitor in of_kind(objects, "ServiceMonitor"):
        assert monitor["spec"]["selector"]["matchLabels"] == services["tokenway"]["metadata"]["labels"]
        assert monitor["spec"]["endpoints"][0]["port"] in [it["name"] for it in services["tokenway"]["spec"]["ports"]]

    workloads = [(it["kind"], it["metadata"]["name"]) for it in of_kind(objects, "Deployment", "StatefulSet")]
    for scaler in of_kind(objects, "HorizontalPodAutoscaler", "ScaledObject"):
        target = scaler["spec"]["scaleTargetRef"]
        workloads.remove((target["kind"], target["name"]))  # it exists, and has no other scaler

    [config] = [it["data"] for it in of_kind(objects, "ConfigMap") if it["metadata"]["name"] == "tokenway"]
    headless = [it for it in services.values() if it["spec"].get("clusterIP") == "None"]
    settings = yaml.safe_load(config["tokenway.yaml"])
    assert settings["server"]["redis_url"] == f"redis://valkey:{services['valkey']['spec']['ports'][0]['port']}"
    replicas = settings["models"][0]["replicas"]
    assert {it["url"] for it in replicas if it.get("discover")} == {
        f"http://{it['metadata']['name']}:{it['spec']['ports'][0]['port']}" for it in headless
    }
