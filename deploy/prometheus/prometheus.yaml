# For a Prometheus without the Operator. The alerts expect the job's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: tokenway
    dns_sd_configs: # every address of the name: scrape each gateway, never a load balancer
      - {names: [tokenway], type: A, port: 9464}
