# vLLM workers, one GPU each. Set the model and the image's version to your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-workers
spec:
  replicas: 4
  # A surge would need a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm-workers}
  template:
    metadata:
      labels: {app: vllm-workers}
    spec:
      automountServiceAccountToken: false
      # A service's variables can be taken for vLLM's own, as VLLM_PORT is.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 350
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.33.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            # Without these, any request with tools gets 400. The parser depends on the model.
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --reasoning-parser=qwen3
            # Without it, SIGTERM abandons the requests that are running.
            - --shutdown-timeout=300
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Longer than a DNS cache's 30 s and a look-up, so that the routers drain it first.
            preStop:
              sleep: {seconds: 40}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
# Headless: its name has an address for each ready pod.
apiVersion: v1
kind: Service
metadata:
  name: vllm-workers
spec:
  clusterIP: None
  selector: {app: vllm-workers}
  ports:
    - {name: http, port: 8000}
---
# The workers want no key, so only the routers may reach them. Add your Prometheus to scrape them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-workers
spec:
  podSelector:
    matchLabels: {app: vllm-workers}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: warmlane}
      ports:
        - port: 8000
