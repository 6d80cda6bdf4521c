"""Sends requests to the engines, and times their answers as a user sees them."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from .server import Server

_TOP_TOKENS = 10
_SETTLE_SECONDS = 0.25
_RESET_ATTEMPTS = 40


@dataclass
class Answer:
    sent: float
    prompt_tokens: int
    arrivals: list[float] = field(default_factory=list)
    """When each piece of the answer came. Without streaming there is one piece."""
    cached_tokens: int = 0
    first_logprobs: dict[str, float] = field(default_factory=dict)
    """The likeliest candidates for the first token."""
    transfer_params: dict[str, Any] | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    def add(self, piece: dict[str, Any], arrived: float) -> None:
        if choices := piece["choices"]:
            self.arrivals.append(arrived)
            if not self.first_logprobs and (logprobs := choices[0].get("logprobs")):
                self.first_logprobs = next(iter(logprobs["top_logprobs"]), {})
        if details := (piece.get("usage") or {}).get("prompt_tokens_details"):
            self.cached_tokens = details["cached_tokens"]
        if params := piece.get("kv_transfer_params"):
            # With this field, decode would report prefill's cached tokens in place of its own.
            params.pop("remote_prefill_cached_tokens", None)
            self.transfer_params = params


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    server: Server

    async def complete(
        self,
        prompt: list[int],
        new_tokens: int = 1,
        *,
        stream: bool = False,
        logprobs: bool = True,
        transfer_params: dict[str, Any] | None = None,
    ) -> Answer:
        body = {
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": _TOP_TOKENS if logprobs else None,
            "return_tokens_as_token_ids": True,
            "stream": stream,
            "stream_options": {"include_usage": True} if stream else None,
            "kv_transfer_params": transfer_params,
        }
        payload = aiohttp.JsonPayload(body)
        answer = Answer(time.perf_counter(), len(prompt))
        try:
            async with self.session.post(self.server.url("v1/completions"), data=payload) as reply:
                async for line in reply.content:
                    text = line.removeprefix(b"data: ").strip()
                    if text not in (b"", b"[DONE]"):
                        arrived = time.perf_counter()
                        answer.add(self._piece(text), arrived)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.server.failure(f"did not answer ({error!r})") from None
        return answer

    def _piece(self, text: bytes) -> dict[str, Any]:
        if b'"choices"' not in text:
            raise self.server.failure(f"answered {text[:500].decode(errors='replace')}")
        piece: dict[str, Any] = json.loads(text)
        return piece

    async def settle(self) -> None:
        """Leaves time for saving, and sends a short request: some connectors save only in steps."""
        await asyncio.sleep(_SETTLE_SECONDS)
        await self.complete([0], 4)

    async def empty_gpu_cache(self) -> None:
        """Empties vLLM's own prefix cache, and leaves the connector's.

        The reset stands in for eviction. Unlike eviction it makes kvferry check the weights before
        the next request, so that request is an untimed one.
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
class Deployment:
    """One engine, or a prefill engine and the decode engine that reads from it."""

    engine: Client
    prefill: Client | None = None

    async def hand_over(self, prompts: list[list[int]]) -> tuple[list[Answer], list[Answer]]:
        """Prefill's answers and then decode's, as a proxy that calls one after the other gets them.

        A single engine gives both, which makes its answers the reference.
        """
        if self.prefill is None:
            alone = await asyncio.gather(*map(self.engine.complete, prompts))
            return alone, alone
        ask = {"do_remote_decode": True, "do_remote_prefill": False}
        offers = await asyncio.gather(
            *(self.prefill.complete(prompt, transfer_params=ask) for prompt in prompts)
        )
        answers = await asyncio.gather(
            *(
                self.engine.complete(prompt, transfer_params=offer.transfer_params)
                for prompt, offer in zip(prompts, offers, strict=True)
            )
        )
        return offers, answers
