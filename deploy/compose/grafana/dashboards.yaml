apiVersion: 1
providers:
  - name: tokenway
    type: file
    options: {path: /dashboards}
