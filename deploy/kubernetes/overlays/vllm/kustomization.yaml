# Gateways in front of a pool of vLLM pods on GPUs, with one llama-server on CPUs for when none is up.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenway
images:
  - name: tokenway.invalid/gateway
    newName: tokenway.invalid/gateway # your build of the Dockerfile's `gateway` target
    newTag: 0.1.0
resources:
  - ../../base
  - ../../engines/vllm
  - ../../engines/llama-server
  - autoscaling.yaml # needs KEDA
components:
  - ../../components/monitoring # needs the Prometheus Operator
configMapGenerator:
  - name: tokenway
    behavior: replace
    files: [tokenway.yaml]
    options:
      disableNameSuffixHash: true
