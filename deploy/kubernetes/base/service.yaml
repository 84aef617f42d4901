apiVersion: v1
kind: Service
metadata:
  name: tokenway
  labels: {app.kubernetes.io/name: tokenway}
spec:
  selector: {app.kubernetes.io/name: tokenway}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: metrics, port: 9464, targetPort: metrics}
