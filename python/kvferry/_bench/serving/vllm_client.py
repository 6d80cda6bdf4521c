"""Calls vLLM as its clients and its router do."""

import asyncio
import time
import uuid
from dataclasses import dataclass
from typing import Any, cast

import aiohttp

from .client import TOP_TOKENS, Answer, Client, Deployment
from .workloads import Inputs, Measurement, Measurements, until_all_end

_RESET_ATTEMPTS = 40
_KEPT_BY_THE_ROUTER = ("remote_engine_id", "remote_host", "remote_port", "tp_size")


def _add(answer: Answer, piece: dict[str, Any], arrived: float) -> None:
    if choices := piece["choices"]:
        answer.arrivals.append(arrived)
        if not answer.first_logprobs and (logprobs := choices[0].get("logprobs")):
            answer.first_logprobs = next(iter(logprobs["top_logprobs"]), {})
    if details := (piece.get("usage") or {}).get("prompt_tokens_details"):
        answer.cached_tokens = details["cached_tokens"]
    if params := piece.get("kv_transfer_params"):
        # With this field, decode would report prefill's cached tokens in place of its own.
        params.pop("remote_prefill_cached_tokens", None)
        answer.transfer_params = params


class VLLMClient(Client):
    async def complete(
        self,
        prompt: list[int],
        new_tokens: int = 1,
        *,
        stream: bool = False,
        logprobs: bool = True,
        transfer_params: dict[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Answer:
        body = {
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_TOKENS if logprobs else None,
            "return_tokens_as_token_ids": True,
            "stream": stream,
            "stream_options": {"include_usage": True} if stream else None,
            "kv_transfer_params": transfer_params,
        }
        payload = aiohttp.JsonPayload(body)
        headers = {} if request_id is None else {"X-Request-Id": request_id}
        answer = Answer(time.perf_counter(), len(prompt))
        async for piece, arrived in self.pieces("v1/completions", payload, b'"choices"', headers):
            _add(answer, piece, arrived)
        return answer

    async def empty_gpu_cache(self) -> None:
        """A reset stands in for eviction.

        It makes kvferry check the weights before the next request, which is an untimed one.
        """
        for _ in range(_RESET_ATTEMPTS):
            await self.settle()
            async with self.session.post(self.server.url("reset_prefix_cache")) as reply:
                succeeded = (await reply.json()).get("success")
            if succeeded:
                await self.settle()
                return
        raise self.server.failure("did not reset its prefix cache")


@dataclass(frozen=True)
class _Router:
    engine: VLLMClient
    prefill: VLLMClient | None

    async def hand_over(self, prompts: list[list[int]]) -> tuple[list[Answer], list[Answer]]:
        """Prefill's answers and then decode's, as a proxy that calls one after the other gets them.

        A single engine gives both, which makes its answers the reference.
        """
        if self.prefill is None:
            alone = await asyncio.gather(*map(self.engine.complete, prompts))
            return alone, alone
        ids = [uuid.uuid4().hex for _ in prompts]
        offers = await asyncio.gather(*map(self._prefill, prompts, ids))
        return offers, await asyncio.gather(*map(self._decode, prompts, ids, offers))

    async def route(self, prompt: list[int], earlier: Answer) -> tuple[Answer, Answer]:
        """Prefill's answer and decode's, as vllm-router gets them after an `earlier` of prefill's.

        It calls both engines at once if that answer has asked for it.
        """
        if not _asks_for_both_at_once(earlier):
            (offer,), (answer,) = await self.hand_over([prompt])
            return offer, answer
        name = uuid.uuid4().hex
        return await asyncio.gather(
            self._prefill(prompt, name), self._decode(prompt, name, earlier)
        )

    async def _prefill(self, prompt: list[int], request_id: str) -> Answer:
        assert self.prefill is not None
        ask = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": request_id}
        return await self.prefill.complete(prompt, transfer_params=ask, request_id=request_id)

    async def _decode(self, prompt: list[int], request_id: str, prefills: Answer) -> Answer:
        params = prefills.transfer_params
        if params is not None and _asks_for_both_at_once(prefills):
            params = {name: params.get(name, 1) for name in _KEPT_BY_THE_ROUTER} | {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_request_id": request_id,
                "transfer_id": request_id,  # NIXL's push mode pairs the two requests by it.
            }
        return await self.engine.complete(prompt, transfer_params=params, request_id=request_id)


def _asks_for_both_at_once(prefills: Answer) -> bool:
    return (prefills.transfer_params or {}).get("transfer_mode") == "push"


async def handoff(deployment: Deployment, inputs: Inputs) -> Measurements:
    sizes = inputs.sizes
    router = _Router(cast(Any, deployment.engine), cast(Any, deployment.prefill))
    for count in sizes.prompts:
        offers, answers = await router.hand_over([inputs.tokens(count, "handoff", count)])
        yield Measurement(f"prefill, {count:,}", offers[0].first_token_seconds, answers)
        yield until_all_end(f"then decode's first token, {count:,}", answers)
        offer, answer = await router.route(inputs.tokens(count, "routed", count), offers[0])
        whole = answer.arrivals[0] - offer.sent
        yield Measurement(
            f"prefill behind a router, {count:,}", offer.first_token_seconds, [answer]
        )
        yield Measurement(f"both behind a router, {count:,}", whole, [answer])
    count = sizes.prompts[0]
    _, answers = await router.hand_over(inputs.prompts(sizes.handoffs, count, "handoffs"))
    yield until_all_end(f"decode's first tokens, {sizes.handoffs} of {count:,}", answers)
