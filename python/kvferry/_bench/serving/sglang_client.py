"""Calls SGLang as its clients and its router do."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from typing import Any, cast

import aiohttp
import numpy as np

from .client import TOP_TOKENS, Answer, Client, Deployment
from .workloads import Inputs, Measurement, Measurements

BOOTSTRAP_FLAG = "--disaggregation-bootstrap-port"
# Prefill samples the first token, so only the second shows whether the cache has arrived. This
# makes the first the same in every engine.
_FORCE_FIRST_TOKEN = {"1": 50.0}
# Attention makes longer prompts take longer for each token that they evict.
_EVICTING_TOKENS = 4096


@dataclass(frozen=True)
class SGLangClient(Client):
    cache_tokens: int
    longest_prompt: int
    vocabulary: int

    async def complete(
        self,
        prompt: list[int],
        new_tokens: int = 1,
        *,
        stream: bool = False,
        logprobs: bool = True,
        room: dict[str, Any] | None = None,
    ) -> Answer:
        """With a `room`, the answer's logprobs are those of its second token."""
        sampling: dict[str, Any] = {
            "max_new_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        if room is not None:
            sampling["logit_bias"] = _FORCE_FIRST_TOKEN
        body = {
            "input_ids": prompt,
            "sampling_params": sampling,
            "stream": stream,
            "return_logprob": logprobs,
            "top_logprobs_num": TOP_TOKENS if logprobs else 0,
        }
        payload, position = aiohttp.JsonPayload(body | (room or {})), int(room is not None)
        answer = Answer(time.perf_counter(), len(prompt))
        async for piece, arrived in self.pieces("generate", payload, b'"meta_info"', {}):
            found = piece["meta_info"]
            if (found["finish_reason"] or {}).get("type") == "abort":
                raise self.server.failure(f"aborted a request ({found['finish_reason']})")
            answer.arrivals.append(arrived)
            answer.cached_tokens = found["cached_tokens"]
            for candidates in found.get("output_top_logprobs", [])[position : position + 1]:
                answer.first_logprobs = {str(token): logprob for logprob, token, _ in candidates}
        return answer

    async def empty_gpu_cache(self) -> None:
        """By evicting it with other prompts, since a flush would empty HiCache's pool too."""
        await self.settle()
        generator = np.random.default_rng()
        length = min(self.longest_prompt, _EVICTING_TOKENS)
        for start in range(0, self.cache_tokens, length):
            count = min(length, self.cache_tokens - start)
            await self.complete(generator.integers(1, self.vocabulary, count).tolist())
        await self.settle()

    async def settle(self) -> None:
        """Prefill and decode engines take no request alone, and save nothing."""
        if "--disaggregation-mode" not in self.server.arguments:
            await super().settle()


async def _route(deployment: Deployment, prompt: list[int]) -> Answer:
    """Calls both engines at once. A single engine's answer is the reference."""
    engine = cast(SGLangClient, deployment.engine)
    if (prefill := cast(SGLangClient | None, deployment.prefill)) is None:
        return await engine.complete(prompt, 2, stream=True, room={})
    arguments = prefill.server.arguments
    room = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": int(arguments[arguments.index(BOOTSTRAP_FLAG) + 1]),
        "bootstrap_room": secrets.randbits(62) + 1,
    }
    answer, _ = await asyncio.gather(
        engine.complete(prompt, 2, stream=True, room=room), prefill.complete(prompt, 2, room=room)
    )
    return answer


async def handoff(deployment: Deployment, inputs: Inputs) -> Measurements:
    sizes = inputs.sizes
    for count in sizes.prompts:
        answer = await _route(deployment, inputs.tokens(count, "routed", count))
        yield Measurement(f"both behind a router, {count:,}", answer.first_token_seconds, [answer])
    count = sizes.prompts[0]
    prompts = inputs.prompts(sizes.handoffs, count, "handoffs")
    answers = await asyncio.gather(*(_route(deployment, prompt) for prompt in prompts))
    seconds = max(each.arrivals[0] for each in answers) - min(each.sent for each in answers)
    yield Measurement(f"both behind a router, {sizes.handoffs} of {count:,}", seconds, answers)
