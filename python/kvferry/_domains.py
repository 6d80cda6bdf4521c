"""`Domains`: partitions of a GPU for top-k."""

from weakref import WeakValueDictionary

from . import _checks, _core, _frameworks

# A torch.compile graph cannot hold a Python object, so it refers to its Domains by number.
DOMAINS_BY_NUMBER: "WeakValueDictionary[int, Domains]" = WeakValueDictionary()


class Domains:
    """Partitions of one GPU's SMs, among which `topk` distributes requests.

    Create it before any graph capture, and keep it alive as long as any graph that uses it.
    """

    _last_number = 0

    def __init__(
        self,
        count: int = 2,
        *,
        balanced: bool = False,
        gpu: int | None = None,
        min_scores: int = _core.MIN_SHARDED_SCORES,
    ) -> None:
        current, stream = _frameworks.current_gpu_and_stream()
        index = current if gpu is None else _checks.integer(gpu, "gpu", bits=32)
        self._native = _core.Domains(
            index,
            _checks.integer(count, "count", bits=32),
            _checks.instance(balanced, bool, "balanced"),
            _checks.integer(min_scores, "min_scores"),
            stream,
        )
        self._number = Domains._last_number = Domains._last_number + 1
        DOMAINS_BY_NUMBER[self._number] = self

    @property
    def sm_counts(self) -> tuple[int, ...]:
        return tuple(self._native.sm_counts())

    def __repr__(self) -> str:
        return f"<kvferry.Domains of {' + '.join(map(str, self.sm_counts))} SMs>"
