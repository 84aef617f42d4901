apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: llama-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: llama-server}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # an engine takes minutes to come back
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Queued plus running: by the queue alone, a pool that keeps up would be scaled down.
        query: sum(model:tokenway_demand:avg1m{namespace="tokenway", model="chat"})
        threshold: "3" # requests for each pod
