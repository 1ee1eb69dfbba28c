# One model across two nodes, on vLLM's mp backend, with a vguard in each pod. Needs the LeaderWorkerSet controller.
# Keep the arguments of the two templates equal. vguard.yaml shows how to run without root.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llm
spec:
  replicas: 1
  # The leader is ready only after its workers have joined, so they must not wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    # vguard restarts the ranks inside their pods. This is for a lost pod, or a vguard that gave up.
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: llm
          app.kubernetes.io/component: leader
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40
        containers:
          - name: vllm
            image: registry.example.com/vguard:v0.36.0
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            env:
              - name: VGUARD_ADMIN
                value: 0.0.0.0:8081
              - name: VGUARD_STATE_DIR
                value: /var/lib/vguard
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIP
            envFrom:
              - secretRef:
                  name: llm
                  optional: true
            ports:
              - name: http
                containerPort: 8000
              - name: admin
                containerPort: 8081
            livenessProbe:
              httpGet:
                path: /livez
                port: admin
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet:
                path: /readyz
                port: admin
              periodSeconds: 2
              timeoutSeconds: 5
              failureThreshold: 2
            terminationMessagePolicy: FallbackToLogsOnError
            resources:
              limits:
                nvidia.com/gpu: "8"
            volumeMounts:
              - name: shm
                mountPath: /dev/shm
              - name: state
                mountPath: /var/lib/vguard
        volumes:
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: 16Gi
          - name: state
            emptyDir: {}
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: llm
          app.kubernetes.io/component: worker
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40
        containers:
          - name: vllm
            image: registry.example.com/vguard:v0.36.0
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            env:
              - name: VGUARD_ADMIN
                value: 0.0.0.0:8081
              - name: VGUARD_STATE_DIR
                value: /var/lib/vguard
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIP
            envFrom:
              - secretRef:
                  name: llm
                  optional: true
            ports:
              - name: admin
                containerPort: 8081
            livenessProbe:
              httpGet:
                path: /livez
                port: admin
              timeoutSeconds: 5
              failureThreshold: 12
            terminationMessagePolicy: FallbackToLogsOnError
            resources:
              limits:
                nvidia.com/gpu: "8"
            volumeMounts:
              - name: shm
                mountPath: /dev/shm
              - name: state
                mountPath: /var/lib/vguard
        volumes:
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: 16Gi
          - name: state
            emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  # The controller takes the set's own name for a headless Service.
  name: llm-leader
spec:
  selector:
    app.kubernetes.io/name: llm
    app.kubernetes.io/component: leader
  ports:
    - name: http
      port: 8000
      targetPort: http
