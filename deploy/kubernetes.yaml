# One hotloop server with a volume for its caches. docs/deploying.md has the steps, which include creating the secret.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hotloop-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 40Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hotloop
spec:
  replicas: 1
  strategy:
    type: Recreate  # Only one node can mount the volume at a time.
  progressDeadlineSeconds: 2100  # A rollout must outlast the startup probe.
  selector:
    matchLabels:
      app: hotloop
  template:
    metadata:
      labels:
        app: hotloop
    spec:
      # This covers the pause before the signal (5 s), the drain (30 s) and saving the prefix cache (up to 60 s).
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount makes the cached files writable by the group, and hotloop does not trust such files.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: hotloop
          image: registry.example.com/hotloop:0.1.0  # Build deploy/Dockerfile, and push it to your own registry.
          # The image adds --host=0.0.0.0. On that address the Host header is not checked, so probes may name the pod's IP.
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --port=8000, --drain-seconds=30, --kv-swap-gb=8]
          env:
            - name: HOTLOOP_API_KEY
              valueFrom:
                secretKeyRef:
                  name: hotloop
                  key: api-key
            - name: HF_TOKEN  # Only gated and private models need this.
              valueFrom:
                secretKeyRef:
                  name: hotloop
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8000
          # /health needs no key. The first start gets 30 minutes to download and pack the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server exits by itself if its engine dies or stalls, so this is only for a web server that hangs.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # The service stops sending new requests before the server starts to refuse them.
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: hotloop-cache
        - name: tmp
          emptyDir: {}
        - name: shm  # With --replicas, Ray needs more than the 64 MB that a container gets.
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: hotloop
spec:
  selector:
    app: hotloop
  ports:
    - name: http
      port: 8000
      targetPort: http
