"""Sends requests to the engines, and times their answers as a user sees them."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from .server import Server

TOP_TOKENS = 10
_SETTLE_SECONDS = 0.25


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


@dataclass(frozen=True)
class Client(ABC):
    session: aiohttp.ClientSession
    server: Server

    @abstractmethod
    async def complete(
        self, prompt: list[int], new_tokens: int = 1, *, stream: bool = False, logprobs: bool = True
    ) -> Answer: ...

    @abstractmethod
    async def empty_gpu_cache(self) -> None:
        """Empties the engine's own prefix cache, and leaves the connector's."""

    async def pieces(
        self, path: str, payload: aiohttp.JsonPayload, marker: bytes, headers: dict[str, str]
    ) -> AsyncIterator[tuple[dict[str, Any], float]]:
        """Each piece of an answer, and when it came. A piece without `marker` is an error."""
        try:
            async with self.session.post(
                self.server.url(path), data=payload, headers=headers
            ) as reply:
                async for line in reply.content:
                    arrived, text = time.perf_counter(), line.removeprefix(b"data: ").strip()
                    if marker in text:
                        yield json.loads(text), arrived
                    elif text not in (b"", b"[DONE]"):
                        raise self.server.failure(f"answered {text[:500].decode(errors='replace')}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.server.failure(f"did not answer ({error!r})") from None

    async def settle(self) -> None:
        """Leaves time for saving, and sends a short request: some connectors save only in steps."""
        await asyncio.sleep(_SETTLE_SECONDS)
        await self.complete([0], 4)


@dataclass(frozen=True)
class Deployment:
    """One engine, or a prefill engine and the decode engine that reads from it."""

    engine: Client
    prefill: Client | None = None
