"""KVFERRY_TOPK, on vLLM's own class for the selection, against that class's PyTorch back end."""

import pytest
import torch
import vllm
from engines import ON_GPU, Engine, EngineError
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

from kvferry.vllm import _plugin, _topk

DEVICE = "cuda" if ON_GPU else "cpu"
K = 64
reference_forward = SparseIndexerTopk.forward


@pytest.fixture
def install(monkeypatch):
    for name in ("forward", "forward_prefill", "prefill_takes_bf16_logits"):
        monkeypatch.setattr(SparseIndexerTopk, name, getattr(SparseIndexerTopk, name))
    return _topk.install


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def padded_logits(rows, width):
    """Rows as DeepGEMM leaves them: apart in memory, with garbage past their ends."""
    torch.manual_seed(0)
    return torch.randn(rows, width + 24, device=DEVICE)[:, :width]


def result_buffer(rows):
    return torch.full((rows + 1, K + 8), 7, dtype=torch.int32, device=DEVICE)


def reference(logits, lengths, next_n=1):
    out = result_buffer(len(logits))[:-1, :K]
    reference_forward(SparseIndexerTopk("torch"), logits, lengths, next_n, out, K, logits.shape[1])
    return out.sort().values


def check(buffer, expected):
    assert torch.equal(buffer[:-1, :K].sort().values, expected)
    assert (buffer[-1] == 7).all() and (buffer[:, K:] == 7).all()


@pytest.mark.parametrize("mode", ["default", "deterministic"])
@pytest.mark.parametrize(
    ("lengths", "next_n"),
    [
        ([[3000], [64], [63], [1], [0], [20000]], 1),
        ([[3000], [65], [1]], 2),
        ([[700, 700, 701], [0, 0, 0]], 3),
    ],
    ids=["decode", "drafts", "drafts with a length for each row"],
)
def test_decode(install, mode, lengths, next_n):
    install(mode)
    logits, lengths, buffer = padded_logits(6, 20000), integers(lengths), result_buffer(6)
    SparseIndexerTopk("auto")(logits, lengths, next_n, buffer[:6, :K], K, 20000)
    check(buffer, reference(logits, lengths, next_n))


@pytest.mark.parametrize("starts", [None, [0, 0, 301, 301, 999]])
def test_prefill_counts_from_each_rows_start(install, starts):
    install("default")
    logits, ends, buffer = padded_logits(5, 1000), [300, 301, 302, 999, 999], result_buffer(5)
    given = None if starts is None else integers(starts)
    SparseIndexerTopk("auto").forward_prefill(logits, given, integers(ends), buffer[:5, :K], K)
    starts = starts or [0] * 5
    shifted = torch.stack([row.roll(-start) for row, start in zip(logits, starts, strict=True)])
    check(buffer, reference(shifted, integers(ends) - integers(starts)))


def test_the_deterministic_mode_gives_ties_to_the_earliest_tokens(install):
    install("deterministic")
    logits, out = torch.zeros(1, 5000, device=DEVICE), result_buffer(1)[:1, :K]
    SparseIndexerTopk("auto")(logits, integers([[5000]]), 1, out, K, 5000)
    assert out.tolist() == [list(range(K))]


def test_a_class_that_the_hook_does_not_fit_is_named(install, monkeypatch):
    monkeypatch.setattr(SparseIndexerTopk, "forward_prefill", lambda self, logits, lengths: None)
    with pytest.raises(
        ImportError, match=r"supports vLLM 0\.36.*no SparseIndexerTopk\.forward_pre"
    ):
        install("default")


def test_another_release_stops_only_if_asked_for(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    _plugin.register.__wrapped__()
    monkeypatch.setenv("KVFERRY_TOPK", "1")
    with pytest.raises(ImportError, match=r"supports vLLM 0\.36, and this is 0\.37\.0"):
        _plugin.register.__wrapped__()


def module_of_the_selection(_worker):
    return SparseIndexerTopk.forward.__module__


def test_an_engine_with_no_connector_reads_the_variable(dense):
    modules = {"1": _topk.__name__, "0": SparseIndexerTopk.__module__}
    for value, module in modules.items():
        with Engine(dense.path, environment={"KVFERRY_TOPK": value}) as engine:
            assert engine.call("collective_rpc", module_of_the_selection) == [module]
    with (
        Engine(dense.path, environment={"KVFERRY_TOPK": "yes"}) as engine,
        pytest.raises(EngineError, match="KVFERRY_TOPK is 'yes'; expected 0, 1 or"),
    ):
        engine.started()
