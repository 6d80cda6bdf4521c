"""KVFERRY_TOPK, through SGLang's own classes, against its PyTorch back end and its page tables."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support import needs_gpu

K, PAGE, WIDTH = 32, 16, 1024


def _run(check, environment, change):
    """Returns the error that stops the engine, if any."""
    os.environ.update(environment)
    from sglang.srt.plugins import load_plugins

    try:
        change()
        load_plugins()
        from sglang.srt.layers.attention.dsa import dsa_topk_backend as module

        name = environment.get("BACKEND", "sgl-kernel")
        settings = SimpleNamespace(kernel=SimpleNamespace(dsa_topk_backend=name))
        with patch.object(module, "get_exec", return_value=settings):
            backend = module.DSATopKBackend.resolve(SimpleNamespace(is_draft_worker=False))
    except (Exception, SystemExit) as error:
        return str(error)
    check(backend)
    return None


def in_a_rank(check=repr, change=int, start="forkserver", **environment):
    """Hooks cannot be undone, so each case has a process, which starts as a sparse model's rank."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as process:
        return process.submit(_run, check, {"KVFERRY_TOPK": "1"} | environment, change).result()


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


class Case:
    """Four rows of two requests, which in prefill share one row of scores for all their tokens."""

    def __init__(self, backend, prefill):
        from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

        torch.manual_seed(0)
        self.backend, self.methods = backend, TopkTransformMethod
        self.logits, self.lengths = torch.randn(4, WIDTH + 8)[:, :WIDTH], integers([0, 31, 33, 701])
        self.starts = integers([0, 0, 301, 301]) if prefill else None
        self.requests = integers([0, 0, 1, 1] if prefill else range(4))
        rows = 2 if prefill else 4
        self.table = torch.randperm(rows * WIDTH // PAGE).view(rows, -1).int()

    @property
    def indices(self):
        """What SGLang's PyTorch back end selects from the scores as they are now."""
        reference = type(self.backend).TORCH
        return reference.topk_func.__wrapped__(reference, self.logits, self.lengths, K, self.starts)

    def transform(self, method, **more):
        metadata = SimpleNamespace(
            real_page_table=self.table,
            page_size=PAGE,
            topk_v2_plan=torch.empty(5, 2),
            token_to_batch_idx=self.requests,
            prefill_cp_sharded=False,
        )
        return self.backend.topk_transform(
            self.logits, self.lengths, K, method, metadata, row_starts=self.starts, **more
        )

    def slots(self, indices):
        one_by_one = (self.table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)
        slots = one_by_one[self.requests].gather(1, indices.clamp(min=0).long())
        return slots.where(indices >= 0, -1).int()


def same_sets(one, other):
    return torch.equal(one.sort().values, other.sort().values)


def check_deepseek_v32(backend):
    for prefill in (False, True):
        case = Case(backend, prefill)
        assert same_sets(case.transform(case.methods.PAGED), case.slots(case.indices))
        assert same_sets(case.transform(case.methods.PAGED, force_unfused_topk=True), case.indices)
        offsets = integers([5, 5, 301, 301])
        ragged = case.transform(case.methods.RAGGED, topk_indices_offset=offsets)
        assert same_sets(ragged, (case.indices + offsets[:, None]).where(case.indices >= 0, -1))


def check_deepseek_v4(backend):
    from sglang.kernels.ops.attention.dsv4 import topk_transform_paged_v2

    case, (slots, raw) = Case(backend, prefill=False), torch.empty(2, 4, K, dtype=torch.int32)
    topk_transform_paged_v2(case.logits, case.lengths, case.table, slots, PAGE, None, raw)
    assert same_sets(raw, case.indices) and torch.equal(slots, case.slots(raw))
    topk_transform_paged_v2(case.logits, case.lengths, None, slots, 1, None)
    assert same_sets(slots, case.indices)


@pytest.mark.parametrize("mode", ["1", "deterministic"])
@pytest.mark.parametrize("check", [check_deepseek_v32, check_deepseek_v4])
def test_selections_are_the_references(check, mode):
    assert in_a_rank(check, KVFERRY_TOPK=mode) is None


def check_on_the_gpu(backend):
    torch.set_default_device("cuda")
    check_deepseek_v32(backend)
    check_deepseek_v4(backend)
    for prefill in (False, True):
        case = Case(backend, prefill)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            slots = case.transform(case.methods.PAGED)
        for _ in range(2):
            case.logits.normal_()
            case.lengths -= case.lengths // 4
            graph.replay()
            assert same_sets(slots, case.slots(case.indices))


@needs_gpu
@pytest.mark.parametrize("mode", ["1", "deterministic"])
def test_a_graph_selects_from_each_replays_scores(mode):
    environment = {"KVFERRY_TOPK": mode, "SGLANG_USE_CPU_ENGINE": "0"}
    assert in_a_rank(check_on_the_gpu, start="spawn", **environment) is None


def check_untouched(backend):
    assert not hasattr(backend.topk_func, "__wrapped__")


def test_nothing_changes_without_the_variable():
    assert in_a_rank(check_untouched, KVFERRY_TOPK="") is None


def later_release():
    from kvferry.sglang import _hooks

    _hooks.version = lambda _: "1.1.0"


def other_arguments():
    from sglang.kernels.ops.attention.dsv4 import topk

    topk.topk_transform_packed_v2 = lambda scores, page_tables: None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"KVFERRY_TOPK": "yes"}, "KVFERRY_TOPK is 'yes'; expected"),
        ({"BACKEND": "flashinfer"}, "leave out --dsa-topk-backend"),
        ({"SGLANG_OPT_USE_TOPK_V2": "0"}, "SGLANG_OPT_USE_TOPK_V2=1"),
        ({"change": later_release}, "kvferry supports SGLang 1.0.1"),
        ({"change": other_arguments}, "topk_transform_packed_v2(scores, seq_lens"),
    ],
)
def test_an_engine_that_would_not_use_it_stops(arguments, message):
    assert message in in_a_rank(**arguments)
