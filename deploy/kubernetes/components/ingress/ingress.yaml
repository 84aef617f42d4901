apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: tokenway
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600" # a reply that is not streamed is silent until it is whole
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [llm.example.com], secretName: tokenway-tls}
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: tokenway, port: {name: http}}
