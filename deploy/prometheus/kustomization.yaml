apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service-monitor.yaml, prometheus-rule.yaml]
labels:
  - pairs: {release: kube-prometheus-stack} # whatever your Prometheus selects monitors and rules by
