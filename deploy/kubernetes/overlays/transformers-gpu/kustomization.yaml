# Each gateway pod has a GPU, and runs the model itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenway
images:
  - name: tokenway.invalid/gateway
    newName: tokenway.invalid/cuda # your build of the Dockerfile's `cuda` target
    newTag: 0.1.0
resources:
  - ../../base
  - autoscaling.yaml # needs KEDA
components:
  - ../../components/monitoring # needs the Prometheus Operator
configMapGenerator:
  - name: tokenway
    behavior: replace
    files: [tokenway.yaml]
    options:
      disableNameSuffixHash: true
patches:
  - path: gpu.yaml
  - patch: | # KEDA makes its own
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: tokenway}
