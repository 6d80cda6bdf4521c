"""kv.topk with streams, graphs and domains."""

import pytest
import torch
from gpu_support import busy_stream
from support import needs_gpu, run_python
from topk_oracle import expected, random_scores

import kvferry as kv

pytestmark = needs_gpu
K = 2048


def capture(scores, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kv.topk(scores, K, deterministic=True, **options)
    return graph, out


FIRST_CALL = """
import torch, kvferry as kv
from topk_oracle import expected, random_scores
scores, graph = random_scores(2, 100_000, "cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = kv.topk(scores, 512, deterministic=True)
graph.replay()
print(torch.equal(out, expected(scores, 512)))
"""


def test_a_graph_captures_the_first_call_of_a_process():
    result = run_python("-c", FIRST_CALL)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_a_thousand_alternating_replays_with_changing_lengths(sharded):
    domains = kv.Domains(min_scores=0) if sharded else None
    graphs = []
    for rows, width in ((4, 131_072), (150, 20_000)):
        scores = random_scores(rows, width, "cuda")
        lengths = torch.zeros(rows, dtype=torch.int32, device="cuda")
        graphs.append((scores, lengths, *capture(scores, lengths=lengths, domains=domains)))
    torch.manual_seed(0)
    for replay in range(1000):
        scores, lengths, graph, out = graphs[replay % 2]
        lengths.random_(0, scores.shape[1] >> (replay // 2 % 4))
        graph.replay()
        assert torch.equal(out, expected(scores, K, lengths)), replay


def test_thousands_of_calls_back_to_back_on_two_streams():
    inputs = [random_scores(*shape, "cuda") for shape in ((3, 70_000), (5, 4096), (200, 17_000))]
    correct = [expected(scores, K) for scores in inputs]
    streams, wrong = [torch.cuda.Stream() for _ in range(2)], torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    for batch in range(100):
        with torch.cuda.stream(streams[batch % 2]):
            results = [kv.topk(inputs[i % 3], K, deterministic=True) for i in range(30)]
            for i, result in enumerate(results):
                wrong[batch % 2] += (result != correct[i % 3]).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


def test_a_call_waits_for_the_one_whose_result_it_reads():
    scores, counts = random_scores(64, 100_000, "cuda"), torch.zeros(64, 1, device="cuda").int()
    correct = expected(scores, K, scores.argmax(1))
    for _ in range(50):
        kv.topk(scores, 1, out=counts.zero_())
        assert torch.equal(kv.topk(scores, K, lengths=counts[:, 0], deterministic=True), correct)


@pytest.mark.parametrize("how", ["current", "named", "sharded"])
def test_it_is_ordered_after_its_stream(how):
    late, scores = random_scores(4, 9000, "cuda"), torch.zeros(4, 9000, device="cuda")
    domains = kv.Domains(min_scores=0) if how == "sharded" else None
    kv.topk(scores, K, domains=domains)  # Loading the kernel would wait for the stream.
    with busy_stream() as stream:
        scores.copy_(late)
        if how != "named":
            result = kv.topk(scores, K, deterministic=True, domains=domains)
    if how == "named":
        result = kv.topk(scores, K, deterministic=True, stream=stream)
    stream.synchronize()
    assert torch.equal(result, expected(late, K))


def test_cupy_arrays_give_a_cupy_array():
    cupy = pytest.importorskip("cupy")
    scores = random_scores(3, 5000, "cuda")
    result = kv.topk(cupy.from_dlpack(scores), K, deterministic=True)
    assert isinstance(result, cupy.ndarray)
    assert result.tolist() == expected(scores, K).tolist()


def test_arrays_on_another_device_are_named():
    scores = torch.zeros(1, 8, device="cuda")
    with pytest.raises(kv.InvalidArgument, match="lengths is on cpu, but scores is on cuda:0"):
        kv.topk(scores, 2, lengths=[3])
    with pytest.raises(kv.InvalidArgument, match="out is on cpu"):
        kv.topk(scores, 2, out=torch.zeros(1, 2).int())
    with pytest.raises(kv.InvalidArgument, match="domains are of cuda:0, but scores is on cpu"):
        kv.topk(scores.cpu(), 2, domains=kv.Domains())


def test_partitions_cover_the_gpu():
    total = torch.cuda.get_device_properties(0).multi_processor_count
    strict, balanced = kv.Domains().sm_counts, kv.Domains(balanced=True).sm_counts
    assert sum(strict) == sum(balanced) == total
    assert max(balanced) - min(balanced) <= min(2, max(strict) - min(strict))


def test_two_objects_work_at_once():
    scores = random_scores(12, 50_000, "cuda")
    choices = [kv.Domains(3, min_scores=0), kv.Domains(balanced=True, min_scores=0)]
    streams = [torch.cuda.Stream() for _ in choices]
    torch.cuda.synchronize()
    results = [
        kv.topk(scores, K, next_n=2, deterministic=True, domains=domains, stream=stream)
        for _ in range(50)
        for domains, stream in zip(choices, streams, strict=True)
    ]
    torch.cuda.synchronize()
    correct = expected(scores, K)
    assert all(torch.equal(result, correct) for result in results)


def test_domains_fail_closed():
    with pytest.raises(kv.InvalidArgument, match="cannot be cut into 64 strict"):
        kv.Domains(64)
    scores, domains = random_scores(2, 9000, "cuda"), kv.Domains(min_scores=0)
    other, out = torch.cuda.Stream(), kv.topk(scores, K)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(kv.InvalidArgument, match="during a graph capture"):
            kv.Domains()
        kv.topk(scores, K, domains=domains)
        with pytest.raises(kv.InvalidArgument, match="another graph capture"):
            kv.topk(scores, K, domains=domains, out=out, stream=other)
