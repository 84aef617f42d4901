apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: tokenway-dashboards
    files: [dashboards/overview.json, dashboards/replicas.json, dashboards/checkpoints.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"} # Grafana's sidecar loads ConfigMaps with this label
