version: 1
server:
  metrics_port: 9464
  redis_url: redis://valkey:6379 # stored responses and limits, for all the pods
  drain_delay: 5
  grace_period: 120 # if you raise it, raise terminationGracePeriodSeconds as much
keys:
  - name: default
    key: {file: api-key} # from the Secret, which is mounted beside this file
models:
  - name: chat
    source: Qwen/Qwen3-4B
    replicas:
      - name: gpu
        backend: vllm
        url: http://vllm:8000
        discover: true
        max_concurrency: 64 # its 256 sequences, shared by up to 4 gateways
      - name: cpu
        backend: llama-server
        url: http://llama-server:8080
        discover: true
        max_concurrency: 2
        tier: 1
        checkpoint: q4 # other weights, so an answer begun on a GPU does not go on here
