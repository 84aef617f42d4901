apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenway}
  minReplicaCount: 1
  maxReplicaCount: 4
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
        threshold: "24" # requests for each pod
