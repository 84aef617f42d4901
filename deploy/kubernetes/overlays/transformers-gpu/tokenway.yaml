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
      - backend: transformers
        options: {device: cuda, max_concurrency: 32}
