apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenway
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - availability.yaml
  - network-policy.yaml
  - valkey.yaml
configMapGenerator:
  - name: tokenway
    files: [tokenway.yaml]
    options:
      disableNameSuffixHash: true # running pods reload the file; a new name would restart them
