# LiteLLM, sending a share of sessions through warmlane. docs/trial.md has the steps around it.
model_list:
  # The present router, behind the warmlane that only watches.
  - model_name: MODEL
    litellm_params: {model: hosted_vllm/MODEL, api_base: "http://127.0.0.1:30000/v1", api_key: KEY, weight: 1}
  # Make the weights the numbers of workers behind each.
  - model_name: MODEL
    litellm_params: {model: hosted_vllm/MODEL, api_base: "http://127.0.0.1:30001/v1", api_key: KEY, weight: 1}

router_settings:
  routing_strategy: simple-shuffle
  # A session stays on the side that it first drew. Clients name it in x-litellm-session-id.
  optional_pre_call_checks: [session_affinity]

general_settings:
  # The routers need the session's name too.
  forward_client_headers_to_llm_api: true
