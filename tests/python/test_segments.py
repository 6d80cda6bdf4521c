"""kv.copy_segments on the CPU."""

import numpy as np
import pytest

import kvferry as kv


def test_segments_between_several_buffers():
    first, second = np.arange(100, dtype=np.uint8), np.arange(100, 200, dtype=np.uint8)
    out = np.zeros((2, 5), np.uint8)
    buffers = kv.Buffers([first, second, out.T])
    sources = [first.ctypes.data + 7, second.ctypes.data + 97, 0]
    destinations = np.array([5, 0, 0], np.uint64) + np.uint64(out.ctypes.data)
    stats = kv.copy_segments(sources, destinations, [5, 3, 0], buffers=buffers)
    assert out.tolist() == [[197, 198, 199, 0, 0], [7, 8, 9, 10, 11]]
    assert (stats.path, stats.bytes, stats.method) == ("local", 8, "")
    assert kv.copy_segments([], [], [], buffers=buffers).path == "none"


def test_bad_input_is_named_in_the_error_and_moves_nothing():
    source, target = np.ones(8, np.uint8), np.zeros(8, np.uint8)
    ends = [source.ctypes.data], [target.ctypes.data]
    for sizes, buffers, named in [
        ([-1], [source, target], "segment 0 has -1 B"),
        ([4, 4], [source, target], "2 sizes"),
        ([4.0], [source, target], "sizes"),
        ([4], source, "destination of segment 0"),
        ([4], [source, target[::2]], "buffer 1 has gaps"),
        ([4], [source, np.frombuffer(memoryview(target).toreadonly(), np.uint8)], "read-only"),
        ([4], [source, 5], "buffer 1"),
    ]:
        with pytest.raises(kv.InvalidArgument, match=named):
            kv.copy_segments(*ends, sizes, buffers=buffers)
    assert not target.any()


@pytest.mark.parametrize(
    "bad", [{"method": "sm"}, {"max_sms": 0}, {"max_sms_to_host": 0}, {"dma_bytes_to_gpu": 1.5}]
)
def test_a_bad_policy_is_refused_as_it_is_made(bad):
    with pytest.raises(kv.InvalidArgument, match=next(iter(bad))):
        kv.CopyPolicy(**bad)
