"""The arithmetic of `kvferry bench steps`. Its engine needs vLLM and a GPU."""

from kvferry._bench.steps import StepTime, step_time


def test_idle_time_and_overlap_are_not_charged():
    kernels = [
        ("void kvferry::detail::topk::select_rows<512>()", 2, 14),  # It waits for the indexer.
        ("sm90_fp8_paged_mqa_logits", 0, 10),
        ("attention", 20, 26),
        ("void vllm::cooperative::cooperative_topk_cs8<2048>()", 30, 38),
        ("convert_topk_to_slots", 38, 40),
    ]
    assert step_time(kernels, steps=2) == StepTime(all=15, topk=6)


def test_the_suite_says_what_it_needs(cli):
    assert "needs a GPU, and vllm" in cli("bench", "steps", "--device", "cpu", status=2)
