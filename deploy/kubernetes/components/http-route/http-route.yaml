apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenway
spec:
  parentRefs:
    - {name: public, namespace: gateway-system} # your Gateway
  hostnames: [llm.example.com]
  rules:
    - backendRefs:
        - {name: tokenway, port: 8000}
      timeouts:
        request: 0s # none: a proxy's default may cut a stream after seconds
