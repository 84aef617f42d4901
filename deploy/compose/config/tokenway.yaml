version: 1
server:
  metrics_port: 9464
  drain_delay: 0 # no load balancer has to notice
keys:
  - name: default
    key: {env: TOKENWAY_API_KEY}
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-135M-Instruct
