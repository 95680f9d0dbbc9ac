router:
  # Built from deploy/Dockerfile. The tag defaults to the chart's appVersion.
  image: {repository: warmlane, tag: ""}
  replicas: 2
  # An existing Secret, with the keys admin-token and client-api-keys.
  secret: warmlane
  # On an IPv6-only cluster, use "::".
  host: 0.0.0.0
  threads: 2
  maxBufferedBytes: 1073741824
  shutdownTimeoutSecs: 300
  # More flags of `warmlane serve`. They may also set --log-format and --access-log.
  extraArgs: []
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {memory: 2Gi}

discovery:
  # The labels of your own workers' Pods, in the release's namespace. Not used with workers.enabled.
  selector: {}
  port: 8000
  intervalSecs: 2

# What the routers share their state through. They serve on without it.
redis:
  enabled: true
  image: redis:7.2
  # Your own, in place of the chart's.
  url: ""

# vLLM workers. They don't meet the restricted security level.
workers:
  enabled: false
  image: vllm/vllm-openai:v0.33.0
  model: Qwen/Qwen3-8B
  # Not used with autoscaling.enabled.
  replicas: 4
  gpus: 1
  # Without the first two, any request with tools gets 400. The parsers depend on the model.
  extraArgs: [--enable-auto-tool-choice, --tool-call-parser=hermes, --reasoning-parser=qwen3]
  env: []

# A KEDA ScaledObject on warmlane_workers_wanted.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minWorkers: 2
  maxWorkers: 16
  # With your own workers: their Deployment, and the model that names their pool.
  deployment: ""
  pool: ""
  # The data-parallel ranks in a Pod.
  workersPerPod: 1

# For the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
