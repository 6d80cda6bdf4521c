"""The transfers that make up one request's hand-off. Both sides derive them alike.

- `gate/GROUP`, from a group's first rank: decode reads it once it has room, and prefill starts.
- `watch`, from the same rank: open until the end, so either side sees the other give up or die.
- `rows/N`, from each rank: the N-th segment of the prompt, as soon as that is computed.
- `window` and `state`, from each rank: sent with the last segment.
- `outcome`, from the last stage's first rank: the first token, and the weights' identity.
- `done`, from the first rank of a pipeline: decode declines it after its last read of any stage.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from ..._engine.identity import digest_of
from ..._engine.keys import KeyContext, Tokens, prompt_digest
from .._requests import media_of

T = TypeVar("T", bound="Message")

_MAX_SEGMENTS = 32


def key(room: int, *parts: object) -> str:
    return "/".join(map(str, ("sglang", room, *parts)))


def segments(tokens: int, segment_tokens: int) -> list[range]:
    """A long prompt has longer segments, each a multiple of `segment_tokens`."""
    size = segment_tokens * -(-tokens // (segment_tokens * _MAX_SEGMENTS))
    return [range(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def window_start(tokens: int, window: int, page_size: int) -> int:
    """Where the rows begin that SGLang keeps of a window at the end of a prompt."""
    return max(0, tokens - window) // page_size * page_size


def describe_prompt(request: Any, tokens: Tokens) -> str:
    """Placeholders of media and embeddings may differ between the sides, so only count those."""
    if media_of(request) or request.input_embeds is not None:
        return f"{len(tokens)} tokens"
    return f"{len(tokens)} tokens with digest {prompt_digest(KeyContext(), tokens)[-32:]}"


def later_room(room: int, attempt: int) -> int:
    """SGLang recomputes a retracted request in the same room, but a key is used only once."""
    return int(digest_of([room, attempt])[:15], 16) + 1 if attempt else room


@dataclass(frozen=True)
class Message:
    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls: type[T], meta: bytes) -> T:
        fields = json.loads(meta)  # A later release may add fields.
        return cls(**{name: fields[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Gate(Message):
    prompt: str
    adapter: str | None
    """None if its contents are not known."""


@dataclass(frozen=True)
class Outcome(Message):
    model: str
    is_stale: bool
    """Whether earlier weights may have computed some of the rows."""
