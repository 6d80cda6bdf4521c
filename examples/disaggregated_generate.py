"""Generates text with prefill and decode in separate processes, and compares with one process.

    prefill                      ranks, some heads each           decode
    [batch, head, token, dim] -> [block, token, head, dim]     -> [batch, head, token, dim]
    one block                    shuffled blocks of 16 tokens     one block

Needs PyTorch and transformers.
"""

import argparse
import inspect
import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import kvferry as kv

BLOCK_TOKENS = 16
PROMPT = (
    "A ferry is a boat that carries passengers, and sometimes vehicles and cargo, across a body "
    "of water. Ferries are part of the public transport of many waterside cities and islands, "
    "since they cost much less than bridges or tunnels. The busiest routes in the world are"
)


@dataclass(frozen=True)
class Request:
    """What a scheduler would tell every worker."""

    model: str
    device: str
    dtype: torch.dtype
    layers: int
    heads: int
    tokens: int
    dim: int

    def empty(self, *shape: int) -> list[torch.Tensor]:
        return [
            torch.zeros(shape, dtype=self.dtype, device=self.device) for _ in range(self.layers)
        ]

    def describe(
        self, keys: list[torch.Tensor], values: list[torch.Tensor], axes: str, heads: kv.Heads
    ) -> kv.Cache:
        planes = [
            kv.Plane("k", keys, axes=axes, heads=heads),
            kv.Plane("v", values, axes=axes, heads=heads),
        ]
        return kv.Cache(planes, model=self.model)

    def whole_span(self, keys: list[torch.Tensor], values: list[torch.Tensor]) -> kv.Span:
        """In transformers' cache, a request is one block that has all heads."""
        heads = kv.Heads(0, self.heads, total=self.heads)
        return self.describe(keys, values, "block head token dim", heads).span([0], self.tokens)


def load(name: str, device: str) -> Any:
    import transformers  # Imported here, since the intermediate ranks do not need it.

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)


@torch.no_grad()
def generate(model: Any, cache: Any, tokens: list[int], count: int) -> list[int]:
    """Appends `tokens` to the cache, and returns the `count` likeliest that follow."""
    # The argument's name depends on the release of transformers.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    generated = []
    for _ in range(count):
        ids = torch.tensor([tokens], device=model.device)
        tokens = [int(model(ids, use_cache=True, **{name: cache}).logits[0, -1].argmax())]
        generated += tokens
    return generated


def run_rank(pipe: Connection, request: Request, heads: kv.Heads, source: str, ranks: int) -> None:
    """Receives this rank's heads into a paged cache, and offers them to decode."""
    blocks = 2 * (request.tokens // BLOCK_TOKENS + 1)
    shape = (blocks, BLOCK_TOKENS, heads.stop - heads.start, request.dim)
    cache = request.describe(
        request.empty(*shape), request.empty(*shape), "block token head dim", heads
    )
    span = cache.span(torch.randperm(blocks), request.tokens)
    with kv.Agent() as agent:
        received = agent.receive("prefilled", span, [source], receivers=ranks)
        received.wait()
        sent = agent.send("sharded", span)
        pipe.send((agent.address, received.stats))
        sent.wait()


def run_decode(pipe: Connection, request: Request, first_token: int, count: int) -> None:
    """Gathers all heads from the ranks, and decodes. This process never sees the prompt."""
    from transformers import DynamicCache

    model = load(request.model, request.device)
    shape = (1, request.heads, request.tokens, request.dim)
    keys, values = request.empty(*shape), request.empty(*shape)
    with kv.Agent() as agent:
        received = agent.receive("sharded", request.whole_span(keys, values), pipe.recv())
        received.wait()
    cache = DynamicCache()
    for layer in range(request.layers):
        cache.update(keys[layer], values[layer], layer)
    pipe.send((generate(model, cache, [first_token], count), received.stats))


def start(function: Callable[..., None], *arguments: Any) -> Connection:
    """Runs `function` in a new process. If the process dies, reading the pipe raises EOFError."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=function, args=(theirs, *arguments), daemon=True).start()
    theirs.close()
    return ours


def report(move: str, stats: kv.Stats) -> None:
    print(f"{move}: {stats.bytes:,} B, {stats.path}")


def disaggregated(model: Any, prompt: list[int], options: argparse.Namespace) -> list[int]:
    """Prefills here, and has other processes carry the cache and decode."""
    from transformers import DynamicCache

    cache: Any = DynamicCache()
    first = generate(model, cache, prompt, 1)
    keys = [layer.keys for layer in cache.layers]
    values = [layer.values for layer in cache.layers]
    _, heads, tokens, dim = keys[0].shape
    request = Request(options.model, options.device, keys[0].dtype, len(keys), heads, tokens, dim)
    size = min(options.ranks, heads)
    shares = [kv.Heads(r * heads // size, (r + 1) * heads // size, heads) for r in range(size)]

    with kv.Agent() as agent:
        sent = agent.send("prefilled", request.whole_span(keys, values))
        decoder = start(run_decode, request, first[0], options.new_tokens - 1)
        ranks = [start(run_rank, request, share, agent.address, size) for share in shares]
        addresses = []
        for share, rank in zip(shares, ranks, strict=True):
            address, stats = rank.recv()
            addresses.append(address)
            report(f"prefill -> rank with heads [{share.start}, {share.stop})", stats)
        sent.wait()
    decoder.send(addresses)
    rest, stats = decoder.recv()
    report(f"{size} ranks -> decode", stats)
    return [*first, *rest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--ranks", type=int, default=3, help="at most one for each KV head")
    options = parser.parse_args()
    if options.ranks < 1 or options.new_tokens < 2 or not options.prompt:
        parser.error("expected a prompt, one rank or more, and two new tokens or more")

    from transformers import AutoTokenizer, DynamicCache

    model = load(options.model, options.device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    print(f"prompt, {len(prompt)} tokens: {options.prompt!r}")
    try:
        moved = disaggregated(model, prompt, options)
    except (EOFError, ConnectionError):
        sys.exit("A child process failed.")
    alone = generate(model, DynamicCache(), prompt, options.new_tokens)
    print(f"disaggregated: {tokenizer.decode(moved)!r}")
    print(f"one process:   {tokenizer.decode(alone)!r}")
    if moved != alone:
        sys.exit("The tokens differ.")
    print(f"All {len(moved)} tokens are equal.")


if __name__ == "__main__":
    main()
