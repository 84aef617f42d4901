apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: tokenway}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenway}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
