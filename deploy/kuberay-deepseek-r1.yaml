# DeepSeek-R1 at tensor parallel 16: two nodes with 8 GPUs of 80 GB or more each.
# It needs the KubeRay operator, 1.1 or later, and has not been run: vLLM on Ray needs GPUs.
# First make the key that callers will send:
#   kubectl create secret generic deepseek-r1 --from-literal=api-key="$(openssl rand -hex 24)"
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: deepseek-r1
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.60.0"
  headGroupSpec:
    rayStartParams: {}
    # The head is ready only once the other node has joined, through this service.
    headService:
      spec:
        publishNotReadyAddresses: true
    template:
      metadata:
        labels:
          vllm-worker/head: deepseek-r1
      spec:
        enableServiceLinks: false
        volumes: &volumes
          # The weights, about 700 GB, kept on each node between restarts.
          - name: models
            hostPath: {path: /var/lib/vllm-worker, type: DirectoryOrCreate}
          # `fetch` leaves the engine's folder of links here, at the same path on every node.
          - name: cache
            emptyDir: {}
          - name: shm
            emptyDir: {medium: Memory}
        initContainers: &fetch
          - name: fetch
            # Replace with your image, built with WITH_RAY=true.
            image: &image registry.example/vllm-worker:0.2.0-ray
            command: [vllm-worker, fetch]
            env: &settings
              - {name: MODEL_NAME, value: deepseek-ai/DeepSeek-R1}
              # A commit, so that nodes filled on different days hold the same files.
              - {name: MODEL_REVISION, value: 56d4cbbb4d29f4355bab4b9a39ccb717a14ad5ad}
              - {name: BASE_PATH, value: /models}
              - {name: DISTRIBUTED_EXECUTOR_BACKEND, value: ray}
              - {name: TENSOR_PARALLEL_SIZE, value: "16"}
              - {name: MAX_MODEL_LEN, value: "32768"}
              - {name: REASONING_PARSER, value: deepseek_r1}
              # The head's start includes waiting for the other node's download.
              - {name: VLLM_STARTUP_TIMEOUT, value: "7200"}
              - {name: PORT, value: "8000"}
              - {name: API_KEY, valueFrom: {secretKeyRef: {name: deepseek-r1, key: api-key}}}
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: cache, mountPath: /var/cache/vllm-worker}
              - {name: shm, mountPath: /dev/shm}
        containers:
          - name: head
            image: *image
            command: [bash, -c]
            args:
              - >-
                ulimit -n 65536 &&
                ray start --head --port=6379 --disable-usage-stats &&
                exec vllm-worker http
            env: *settings
            volumeMounts: *mounts
            resources: &resources
              limits: {nvidia.com/gpu: 8}
            ports:
              - {name: gcs-server, containerPort: 6379}
            startupProbe:
              httpGet: {path: /ping, port: 8000}
              failureThreshold: 30
            livenessProbe:
              httpGet: {path: /ping, port: 8000}
              timeoutSeconds: 10
            # Not /ping: Kubernetes would take its 204, "starting", for ready.
            readinessProbe:
              httpGet: {path: /health, port: 8000}
              timeoutSeconds: 10
  workerGroupSpecs:
    - groupName: node
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          volumes: *volumes
          initContainers: *fetch
          containers:
            - name: node
              image: *image
              command: [bash, -c]
              args: ['ulimit -n 65536 && eval "$KUBERAY_GEN_RAY_START_CMD"']
              env: *settings
              volumeMounts: *mounts
              resources: *resources
              # KubeRay's own probes may call wget, which the image need not have.
              livenessProbe: &raylet
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                initialDelaySeconds: 30
                timeoutSeconds: 10
                failureThreshold: 12
              readinessProbe: *raylet
---
apiVersion: v1
kind: Service
metadata:
  name: deepseek-r1-api
spec:
  selector:
    vllm-worker/head: deepseek-r1
  ports:
    - {name: http, port: 80, targetPort: 8000}
