apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenway}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # preStop 5 + drain_delay 5 + grace_period 120, and 20 to close engines and send the last spans
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tokenway}
      containers:
        - name: tokenway
          image: tokenway.invalid/gateway # a placeholder: set yours under `images` in the overlay
          args: [serve, --config, /etc/tokenway/tokenway.yaml, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenway, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          startupProbe: # the port opens once the models have loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe: # says nothing of engines, so their outage restarts no gateway
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5} # for the endpoint's removal to reach every proxy
          resources: # one process uses one core; a CPU limit would make streams stutter
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenway, readOnly: true} # with a subPath it would never change
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: tokenway}
              - secret: {name: tokenway}
        - name: cache
          emptyDir: {sizeLimit: 1Gi}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
