apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tokenway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenway}
  endpoints:
    - {port: metrics, path: /metrics, interval: 15s}
