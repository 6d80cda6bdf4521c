"""The workloads. Each runs once on one deployment, and yields its measurements."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..._cli.trace import TimedRequest
from .client import Answer, Deployment

TRACE_PAGE_TOKENS = 512
# The engine plays one replica of a fleet: it gets a share of the trace's conversations, and time
# runs faster, so that its load is a quarter of the trace's. Only two or three of these prompts fit
# in the GPU's cache, so with more load or longer replies the queue would grow without end.
_TRACE_REPLICAS = 32
_TRACE_SPEED = 8
_TRACE_MAX_NEW_TOKENS = 128
# With fewer steps, their 99th percentile would be the single longest one.
_RESTORE_PASSES = 3


@dataclass(frozen=True)
class Sizes:
    prompts: tuple[int, ...] = (1150, 8100, 32150)
    """No multiples of a block, which would favour the connector that has that block."""
    chats: int = 24
    chat_tokens: int = 6000
    turn_tokens: int = 100
    reply_tokens: int = 16
    short_prompts: int = 128
    short_prompt_tokens: int = 100
    long_reply_tokens: int = 200
    decoders: int = 8
    handoffs: int = 32
    context: int = 32768


@dataclass(frozen=True)
class Inputs:
    """One round's inputs: the same for every connector, and unlike any other round's."""

    sizes: Sizes
    vocabulary: int
    round: int
    trace: Sequence[TimedRequest]

    def tokens(self, count: int, purpose: str, number: int = 0) -> list[int]:
        generator = np.random.default_rng([self.round, number, *purpose.encode()])
        tokens: list[int] = generator.integers(1, self.vocabulary, count).tolist()
        return tokens

    def prompts(self, number: int, count: int, purpose: str) -> list[list[int]]:
        return [self.tokens(count, purpose, index) for index in range(number)]


@dataclass(frozen=True)
class Measurement:
    case: str
    seconds: float
    answers: Sequence[Answer]


Measurements = AsyncIterator[Measurement]
Workload = Callable[[Deployment, Inputs], Measurements]


def until_all_end(case: str, answers: Sequence[Answer]) -> Measurement:
    start = min(answer.sent for answer in answers)
    return Measurement(case, max(answer.arrivals[-1] for answer in answers) - start, answers)


def _percentiles(case: str, seconds: list[float], answers: Sequence[Answer]) -> list[Measurement]:
    return [
        Measurement(f"{case}, p{rank}", float(np.percentile(seconds, rank)), answers)
        for rank in (50, 99)
        if seconds
    ]


def _gaps(answers: Sequence[Answer]) -> list[tuple[float, float]]:
    return [gap for answer in answers for gap in pairwise(answer.arrivals)]


async def first_token(deployment: Deployment, inputs: Inputs) -> Measurements:
    engine = deployment.engine
    for count in inputs.sizes.prompts:
        prompt = inputs.tokens(count, "first token", count)
        yield until_all_end(f"first token, {count:,}, computed", [await engine.complete(prompt)])
        await engine.settle()
        yield until_all_end(f"first token, {count:,}, from GPU", [await engine.complete(prompt)])
        await engine.empty_gpu_cache()
        yield until_all_end(f"first token, {count:,}, from host", [await engine.complete(prompt)])


async def chats(deployment: Deployment, inputs: Inputs) -> Measurements:
    """Chats whose histories together overflow the GPU's cache."""
    engine, sizes = deployment.engine, inputs.sizes
    histories = inputs.prompts(sizes.chats, sizes.chat_tokens, "chat")
    for turn in ("first", "later", "later"):
        answers = await asyncio.gather(
            *(engine.complete(history, sizes.reply_tokens) for history in histories)
        )
        yield until_all_end(f"{sizes.chats} chats, {turn} turn", answers)
        await engine.settle()
        for number, history in enumerate(histories):
            history += inputs.tokens(sizes.turn_tokens, f"turn after {len(history)}", number)


async def short_prompts(deployment: Deployment, inputs: Inputs) -> Measurements:
    """What a connector costs when it has nothing to load. Logprobs would hide that cost."""
    sizes = inputs.sizes
    answers = await asyncio.gather(
        *(
            deployment.engine.complete(prompt, sizes.long_reply_tokens, logprobs=False)
            for prompt in inputs.prompts(sizes.short_prompts, sizes.short_prompt_tokens, "short")
        )
    )
    yield until_all_end(f"{sizes.short_prompts} short prompts", answers)


async def decode_beside_restores(deployment: Deployment, inputs: Inputs) -> Measurements:
    """The gaps between tokens that some requests see while others come back from host memory."""
    engine, sizes = deployment.engine, inputs.sizes
    stored = inputs.prompts(sizes.chats, sizes.chat_tokens, "stored")
    await asyncio.gather(*map(engine.complete, stored))
    await engine.empty_gpu_cache()
    new_tokens = _RESTORE_PASSES * sizes.long_reply_tokens
    decoding = asyncio.gather(
        *(
            engine.complete(prompt, new_tokens, stream=True, logprobs=False)
            for prompt in inputs.prompts(sizes.decoders, sizes.short_prompt_tokens, "decoder")
        )
    )
    await engine.complete([0])  # Queued behind the decoders, which have thus begun.
    # The prompts overflow the GPU's cache, so each is gone from there when its turn comes again.
    restored = [await engine.complete(prompt) for prompt in stored * _RESTORE_PASSES]
    start, end = restored[0].sent, restored[-1].arrivals[-1]
    gaps = [last - first for first, last in _gaps(await decoding) if last > start and first < end]
    for measurement in _percentiles("between tokens, beside restores", gaps, restored):
        yield measurement


def one_replicas_share(trace: Sequence[TimedRequest], limit: int) -> list[TimedRequest]:
    """One replica's first `limit` requests. A prompt's first two pages name its conversation."""
    conversations: dict[tuple[int, ...], int] = {}
    share = [
        request
        for request in sorted(trace, key=lambda request: request.seconds)
        if request.pages
        and conversations.setdefault(tuple(request.pages[:2]), len(conversations)) % _TRACE_REPLICAS
        == 0
    ]
    return share[:limit]


async def replay(deployment: Deployment, inputs: Inputs) -> Measurements:
    def prompt_of(request: TimedRequest) -> list[int]:
        pages = (inputs.tokens(TRACE_PAGE_TOKENS, "trace", page) for page in request.pages)
        tokens = [token for page in pages for token in page]
        return tokens[: min(request.prompt_tokens, max(inputs.sizes.prompts))]

    async def send_on_time(request: TimedRequest, prompt: list[int]) -> Answer:
        await asyncio.sleep((request.seconds - inputs.trace[0].seconds) / _TRACE_SPEED)
        new_tokens = min(max(request.new_tokens, 1), _TRACE_MAX_NEW_TOKENS)
        return await deployment.engine.complete(prompt, new_tokens, stream=True)

    prompts = [prompt_of(request) for request in inputs.trace]
    answers = await asyncio.gather(*map(send_on_time, inputs.trace, prompts))
    waits = [answer.first_token_seconds for answer in answers]
    gaps = [last - first for first, last in _gaps(answers)]
    for case, seconds in (("trace, first token", waits), ("trace, between tokens", gaps)):
        for measurement in _percentiles(case, seconds, answers):
            yield measurement


OFFLOAD: dict[str, Workload] = {
    "first-token": first_token,
    "chats": chats,
    "short-prompts": short_prompts,
    "beside-restores": decode_beside_restores,
    "trace": replay,
}
