# For the two gateways behind tokenway.conf:
#   valkey-server --bind 127.0.0.1 --appendonly yes
#   tokenway serve --config tokenway.yaml --port 8000
#   tokenway serve --config tokenway.yaml --port 8001
version: 1
server:
  redis_url: redis://127.0.0.1:6379 # stored responses and limits, for both
keys:
  - name: default
    key: {env: TOKENWAY_API_KEY}
models:
  - name: chat
    source: Qwen/Qwen3-4B
    replicas:
      - {backend: vllm, url: "http://127.0.0.1:9000"} # an engine that you already run
