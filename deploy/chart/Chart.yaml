apiVersion: v2
name: warmlane
description: A cache-aware router for vLLM workers
version: 0.1.0
appVersion: 0.3.0
# For a preStop sleep.
kubeVersion: ">=1.30.0-0"
