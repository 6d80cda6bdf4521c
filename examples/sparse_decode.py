"""Decodes from a cache in host memory, of which the device holds only the rows that top-k selects.

    prefill process                 decode process
    latents    -- transfer -->      host memory  -- kv.HotCache -->  a few slots on the device
    index keys -- transfer -->      the device   -- kv.topk ------>  which rows

The model is transformers' DeepSeek V3.2, small and with random weights. Needs PyTorch and
transformers.
"""

import inspect
import multiprocessing
import sys
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import kvferry as kv

DEVICE = "cuda" if torch.cuda.is_available() and kv.gpu_count() else "cpu"
LAYERS, PROMPT_TOKENS, NEW_TOKENS, BLOCK_TOKENS = 3, 1024, 32, 16
K, SLOTS = 64, 128
RANK, ROPE, INDEX_DIM = 64, 16, 32


def make_model() -> Any:
    from transformers import DeepseekV32Config, DeepseekV32ForCausalLM

    config = DeepseekV32Config(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=RANK,
        qk_rope_head_dim=ROPE,
        qk_nope_head_dim=32,
        v_head_dim=32,
        index_topk=K,
        index_n_heads=16,
        index_head_dim=INDEX_DIM,
        initializer_range=0.1,  # Large, so that the logits depend on every selected row.
    )
    torch.manual_seed(0)
    return DeepseekV32ForCausalLM(config).to(DEVICE).eval()


def rotated(x: torch.Tensor, angles: Any, *, for_indexer: bool) -> torch.Tensor:
    """Applies RoPE to [1, tokens, heads, dim]: the first dims for the indexer, else the last."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as code

    if for_indexer:
        part = x[..., :ROPE]
        part, _ = code.apply_rotary_pos_emb(part, part, *angles, unsqueeze_dim=2)
        return torch.cat([part, x[..., ROPE:]], -1)
    part = x[..., -ROPE:]
    part, _ = code.apply_rotary_pos_emb_interleave(part, part, *angles, unsqueeze_dim=2)
    return torch.cat([x[..., :-ROPE], part], -1)


def new_rows(attention: Any, hidden: torch.Tensor, angles: Any) -> dict[str, torch.Tensor]:
    """What a layer keeps of each token, as [tokens, dim]."""
    latent = rotated(attention.kv_a_proj_with_mqa(hidden)[:, :, None], angles, for_indexer=False)
    latent[..., :RANK] = attention.kv_a_layernorm(latent[..., :RANK])
    key = attention.indexer.k_norm(attention.indexer.wk(hidden))[:, :, None]
    return {"latent": latent[0, :, 0], "index_key": rotated(key, angles, for_indexer=True)[0, :, 0]}


def plane(name: str, layers: list[torch.Tensor]) -> kv.Plane:
    return kv.Plane(name, layers, axes="block token dim", replicated=True)


class Decoder:
    """The caches of one request, and the attention that takes the place of the model's own."""

    def __init__(self) -> None:
        tokens = PROMPT_TOKENS + NEW_TOKENS
        blocks = tokens // BLOCK_TOKENS
        paged = (blocks, BLOCK_TOKENS, RANK + ROPE)
        on_host = [torch.zeros(paged, pin_memory=DEVICE == "cuda") for _ in range(LAYERS)]
        self.host = kv.Cache([plane("latent", on_host)])
        self.table = torch.randperm(blocks)[None].to(DEVICE)
        self.index_keys = list(torch.zeros(LAYERS, 1, tokens, INDEX_DIM, device=DEVICE))
        self.slots = list(torch.zeros(LAYERS, 1, SLOTS, RANK + ROPE, device=DEVICE))
        self.hot = kv.HotCache(self.host, kv.Cache([plane("latent", self.slots)]), slots=SLOTS, k=K)
        self.lengths = torch.tensor([PROMPT_TOKENS], device=DEVICE)

    def receive(self, source: str) -> kv.Stats:
        """Receives the prompt's cache, and returns the stats of the latents' transfer."""
        keys = kv.Cache([plane("index_key", self.index_keys)]).span([0], PROMPT_TOKENS)
        with kv.Agent() as agent:
            latents = agent.receive("latent", self.host.span(self.table[0], PROMPT_TOKENS), source)
            agent.receive("index_key", keys, source).wait()
            latents.wait()
        return latents.stats

    def attend(
        self, attention: Any, hidden_states: torch.Tensor, position_embeddings: Any, **_: Any
    ) -> tuple[torch.Tensor, None]:
        hidden, angles, layer = hidden_states, position_embeddings, attention.layer_idx
        batch = {"lengths": self.lengths, "block_table": self.table}
        rows = new_rows(attention, hidden, angles)
        self.hot.write(layer, rows["latent"], **batch)
        keys = self.index_keys[layer][0]
        keys[self.lengths - 1] = rows["index_key"]

        indexer, compressed = attention.indexer, attention.q_a_layernorm(attention.q_a_proj(hidden))
        probes = rotated(
            indexer.wq_b(compressed).view(1, 1, -1, INDEX_DIM), angles, for_indexer=True
        )
        scores = indexer.weights_proj(hidden)[0] @ (probes[0, 0] @ keys.T).relu()
        indices = kv.topk(scores, K, lengths=self.lengths)
        selected = self.slots[layer][:, self.hot.fetch(layer, indices, **batch)]

        key, value = attention.expand_kv(selected[..., :RANK], selected[..., RANK:])
        query = attention.q_b_proj(compressed).view(1, 1, attention.num_heads, -1)
        query = rotated(query, angles, for_indexer=False).transpose(1, 2)
        weights = (query @ key.transpose(2, 3) * attention.scaling).softmax(-1)
        return attention.o_proj((weights @ value).reshape(1, 1, -1)), None


@torch.no_grad()
def run_decode(pipe: Connection) -> None:
    """The decode process, which never sees the prompt."""
    model, decoder = make_model(), Decoder()
    for layer in model.model.layers:
        layer.self_attn.forward = partial(decoder.attend, layer.self_attn)
    source, token = pipe.recv()
    received, logits = decoder.receive(source), []
    for _ in range(NEW_TOKENS):
        position = decoder.lengths[None].clone()
        decoder.lengths += 1
        ids = torch.tensor([[token]], device=DEVICE)
        logits.append(model(ids, position_ids=position, use_cache=False).logits[0, -1])
        token = int(logits[-1].argmax())
    pipe.send((torch.stack(logits).tolist(), received, decoder.hot.stats()))


def next_logits(model: Any, cache: Any, tokens: list[int]) -> torch.Tensor:
    # The argument's name depends on the release of transformers.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ids = torch.tensor([tokens], device=DEVICE)
    return model(ids, use_cache=True, **{name: cache}).logits[0, -1]


def prefill(model: Any, cache: Any) -> tuple[kv.Cache, int]:
    """Runs the unmodified model on a prompt. Returns what its layers keep, and the next token."""
    kept: dict[str, list[torch.Tensor]] = {"latent": [], "index_key": []}

    def keep(attention: Any, _: Any, named: dict[str, Any]) -> None:
        rows = new_rows(attention, named["hidden_states"], named["position_embeddings"])
        for name, layers in kept.items():
            layers.append(rows[name][None])

    layers = model.model.layers
    hooks = [each.self_attn.register_forward_pre_hook(keep, with_kwargs=True) for each in layers]
    prompt = torch.randint(model.config.vocab_size, (PROMPT_TOKENS,)).tolist()
    token = int(next_logits(model, cache, prompt).argmax())
    for hook in hooks:
        hook.remove()
    return kv.Cache([plane(name, arrays) for name, arrays in kept.items()]), token


@torch.no_grad()
def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=run_decode, args=(theirs,), daemon=True).start()
    theirs.close()

    from transformers import DynamicCache

    model = make_model()
    cache = DynamicCache(config=model.config)
    computed, token = prefill(model, cache)
    with kv.Agent() as agent:
        for name in ("latent", "index_key"):
            agent.send(name, computed.span([0], PROMPT_TOKENS, planes=name))
        try:
            pipe.send((agent.address, token))
            logits, received, stats = pipe.recv()
        except (EOFError, ConnectionError):
            sys.exit("The decode process failed.")

    largest = 0.0
    for decoded in logits:
        own = next_logits(model, cache, [token])
        token = int(own.argmax())
        largest = max(largest, float((own.cpu() - torch.tensor(decoded)).abs().max()))
    print(f"the prompt's latents went to host memory: {received.bytes:,} B, {received.path}")
    print(
        f"{NEW_TOKENS} tokens were decoded on {DEVICE}, holding {SLOTS} of {PROMPT_TOKENS:,} rows"
    )
    print(f"{stats.hits:,} selected rows were present, and {stats.misses:,} were fetched")
    print(f"the logits differ from the unmodified model's by at most {largest:.1e}")
    if not largest < 1e-3:
        sys.exit("That is more than rounding.")


if __name__ == "__main__":
    main()
