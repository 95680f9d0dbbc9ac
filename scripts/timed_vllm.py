"""vLLM's own scheduler, KV cache manager and pool planner, with a profile in place of the GPU.

vLLM chooses every batch, and the profile only says how long that batch takes. This needs vLLM 0.36,
whose internals it calls, but no GPU, no weights and no network.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import CacheConfig, DeviceConfig, KVEventsConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from sweeps import Profile

# vLLM's engine sleeps this long after a step with nothing in it.
EMPTY_STEP_SECONDS = 0.001
# Above any id in a prompt, so that no later prompt matches a reply.
FIRST_REPLY_TOKEN = 1 << 30
# The grid on which the GPU kernels of linear attention can save a state.
STATE_GRID_TOKENS = 64


class Layers(NamedTuple):
    """`size` is one layer's bytes for a token or, if its kind is `state`, for a request."""

    kind: Literal["full", "window", "state"]
    number: int
    size: int
    window: int = 0


def step_seconds(profile: Profile, contexts: Sequence[int], chunks: Sequence[range]) -> float:
    """One step, given each decode's context length and each prefill's positions."""

    def key(name: str) -> float:
        return float(profile.get(name, 0))

    prefilled = sum(map(len, chunks))
    reached = 1 - (1 - key("expert_share")) ** (len(contexts) + prefilled)
    reading = key("weight_read") + key("expert_read") * reached
    seconds = (
        key("step")
        + math.hypot(reading, key("prefill_per_token") * prefilled)
        + key("decode_per_request") * len(contexts)
        + key("decode_per_context_token") * sum(contexts)
    )
    if not chunks:
        return seconds
    seconds += key("prefill_per_token_squared") * sum(c.stop**2 - c.start**2 for c in chunks)
    return max(seconds + key("mixed_per_context_token") * sum(contexts), key("prefill_step"))


def layer_config(layers: Layers, page_tokens: int, page_bytes: int) -> Any:
    """What such a layer would tell vLLM's planner."""
    if layers.kind == "state":
        state = MambaSpec(
            block_size=page_tokens,
            shapes=((layers.size,),),
            dtypes=(torch.uint8,),
            page_size_padded=page_bytes,
        )
        return managers.MambaManager.layer_config(
            state,
            enable_prefix_caching=True,
            num_prefill_checkpoint_blocks=1,
            prefill_checkpoint_alignment=STATE_GRID_TOKENS,
        )
    spec = AttentionSpec(
        block_size=page_tokens, num_kv_heads=1, head_size=layers.size // 4, dtype=torch.bfloat16
    )
    if layers.kind == "window":
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=layers.window)
    return managers.FullAttentionManager.layer_config(spec)


def configure(profile: Profile, layout: Sequence[Layers]) -> tuple[Any, Any]:
    """vLLM's settings, and its plan for memory that holds `kv_tokens` of the full layers' KV."""
    full = layout[0]
    page_tokens = CacheConfig.DEFAULT_BLOCK_SIZE
    if states := [layers.size for layers in layout if layers.kind == "state"]:
        # vLLM grows a page until it holds one state.
        page_tokens = STATE_GRID_TOKENS * math.ceil(max(states) / full.size / STATE_GRID_TOKENS)
    config = VllmConfig(device_config=DeviceConfig(device="cpu"))
    # These are set afterwards, since vLLM would adjust them to a machine with no GPU.
    config.cache_config = CacheConfig(block_size=page_tokens, enable_prefix_caching=True)
    config.cache_config.kv_cache_layout = "LBNHC"
    config.scheduler_config = SchedulerConfig(
        max_model_len=profile["max_model_len"],
        is_encoder_decoder=False,
        max_num_batched_tokens=profile["step_tokens"],
        max_num_seqs=profile["max_sequences"],
        async_scheduling=profile.get("async_scheduling", False),
        long_prefill_token_threshold=profile.get("long_prefill_token_threshold", 0),
    )
    config.model_config = SimpleNamespace(
        max_model_len=profile["max_model_len"],
        original_max_model_len=profile["max_model_len"],
        runner_type="generate",
        skip_tokenizer_init=True,
        supports_kv_cache_grouping=False,
        is_diffusion=False,
        is_encoder_decoder=False,
        uses_mrope=False,
        supports_multimodal_inputs=False,
        multimodal_config=None,
        return_sampling_mask=False,
    )
    model = {
        f"{layers.kind}.{index}": layer_config(layers, page_tokens, page_tokens * full.size)
        for layers in layout
        for index in range(layers.number)
    }
    groups = planning.get_global_kv_cache_groups(config, [model])
    memory = profile["kv_tokens"] * full.number * full.size
    plan, _ = planning.plan_kv_cache(config, [model], [memory], groups)
    config.cache_config.num_gpu_blocks = plan.num_blocks
    config.cache_config.block_size = min(group.block_size for group in plan.kv_cache_groups)
    kv_cache_utils.update_kv_cache_capacity(config, plan)
    return config, plan


@dataclass
class Reply:
    """How a request fared."""

    cached_tokens: int = 0
    first_token_s: float = math.nan
    end_s: float = math.nan


class Step(NamedTuple):
    end_s: float
    batch: Any
    sampled: Any


class Worker:
    """One scheduler, driven as vLLM's engine loop drives it. It has no clock of its own."""

    def __init__(self, profile: Profile, layout: Sequence[Layers], kv_events: bool = False) -> None:
        self.profile = profile
        self.config, plan = configure(profile, layout)
        if kv_events:
            self.config.kv_events_config = KVEventsConfig(
                enable_kv_cache_events=True, publisher="null"
            )
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(plan, self.config)
        self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
            self.config, plan, StructuredOutputManager(self.config), block_size, hash_size
        )
        hash_function = get_hash_fn_by_name(self.config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_function)
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_size, hash_function)
        self.replies: dict[str, Reply] = {}
        self.numbers = itertools.count(FIRST_REPLY_TOKEN)
        self.arriving: list[tuple[float, str, Any]] = []
        self.steps: deque[Step] = deque()
        self.gpu_free_s = 0.0

    def submit(
        self, now: float, prompt: NDArray[np.int32], output_tokens: int, session: str | None = None
    ) -> Reply:
        name = str(next(self.numbers))
        sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True)
        request = Request(
            name,
            prompt,
            sampling,
            None,
            arrival_time=now,
            block_hasher=self.hasher,
            session_id=session,
        )
        front = self.profile["front"] + self.profile["front_per_token"] * len(prompt)
        heapq.heappush(self.arriving, (now + front, name, request))
        self.replies[name] = Reply()
        return self.replies[name]

    def next_wake(self) -> float:
        """The engine sees new requests only when it is idle or a step ends."""
        if self.steps:
            return self.steps[0].end_s
        return self.arriving[0][0] if self.arriving else math.inf

    def advance(self, until: float) -> None:
        while (now := self.next_wake()) <= until and now < math.inf:
            if self.steps:
                self.end_step(self.steps.popleft())
            while self.arriving and self.arriving[0][0] <= now:
                self.scheduler.add_request(heapq.heappop(self.arriving)[2])
            depth = self.config.max_concurrent_batches
            while len(self.steps) < depth and self.scheduler.has_requests():
                self.steps.append(self.begin_step(now))

    def begin_step(self, now: float) -> Step:
        batch = self.scheduler.schedule()
        contexts, chunks, tokens = [], [], []
        for name, scheduled in batch.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            if scheduled == 1 and end > request.num_prompt_tokens:
                contexts.append(end)
            else:
                chunks.append(range(end - scheduled, end))
            tokens.append([] if request.is_prefill_chunk else [int(name)])
        sampled = ModelRunnerOutput(list(batch.num_scheduled_tokens), tokens)
        if not tokens:
            return Step(max(self.gpu_free_s, now + EMPTY_STEP_SECONDS), batch, sampled)
        self.gpu_free_s = max(self.gpu_free_s, now) + step_seconds(self.profile, contexts, chunks)
        return Step(self.gpu_free_s, batch, sampled)

    def end_step(self, step: Step) -> None:
        for client in self.scheduler.update_from_output(step.batch, step.sampled).values():
            for output in client.outputs:
                reply = self.replies[output.request_id]
                if stats := output.prefill_stats:
                    reply.first_token_s, reply.cached_tokens = step.end_s, stats.num_cached_tokens
                if output.finished:
                    reply.end_s = step.end_s
                    del self.replies[output.request_id]
