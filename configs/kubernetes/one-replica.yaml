# A vLLM server that has no other replica: it stays in its Service while vLLM restarts, and the shield holds the requests.
# Set the image, the arguments and the resources, then `kubectl apply -f` this file.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 1
  # A rolling update needs a spare GPU.
  strategy:
    type: Recreate
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: llm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llm
      # Scrape the pod. The Service lacks it until vLLM has served.
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      # A Service named vllm would set VLLM_PORT=tcp://..., and vLLM fails on that.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than vguard's --stop-timeout.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 2000
        fsGroup: 2000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vllm
          image: registry.example.com/vguard:v0.36.0
          args:
            - --model
            - Qwen/Qwen3-0.6B
            # Gives the incident of a hang its stacks, for which py-spy would need SYS_PTRACE. From vLLM 0.33.
            - --watchdog-config
            - '{"dump_dir": "/tmp/stacks", "timeout": 60}'
          env:
            - name: VGUARD_SHIELD
              value: "true"
            - name: VGUARD_ADMIN
              value: 0.0.0.0:8081
            - name: VGUARD_STATE_DIR
              value: /var/lib/vguard
            # vLLM and torch keep their caches under HOME, and torch wants a user name.
            - name: HOME
              value: /home/vllm
            - name: USER
              value: vllm
          # For HF_TOKEN, VLLM_API_KEY and VGUARD_WEBHOOK.
          envFrom:
            - secretRef:
                name: llm
                optional: true
          ports:
            - name: http
              containerPort: 8000
            - name: admin
              containerPort: 8081
          # /livez is about vguard alone, so no probe has to guess how long the model takes to load.
          startupProbe:
            httpGet:
              path: /livez
              port: admin
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /livez
              port: admin
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          # /readyz would take the pod out of service just when the shield should hold.
          readinessProbe:
            httpGet:
              path: /acceptz
              port: admin
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
            limits:
              nvidia.com/gpu: "1"
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: state
              mountPath: /var/lib/vguard
            - name: home
              mountPath: /home/vllm
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
        # Outlives the container, so a remedy is still in force after the kubelet restarts it.
        - name: state
          emptyDir: {}
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector:
    app.kubernetes.io/name: llm
  ports:
    - name: http
      port: 8000
      targetPort: http
