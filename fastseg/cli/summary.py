"""The line with which `fastseg run` closes."""

import time
from collections import Counter
from itertools import accumulate


class Summary:
    def __init__(self) -> None:
        self.frames = 0
        self._latencies = Counter[float]()  # to three digits, so that they do not grow with the frames
        self._start = self._latest = 0.0

    def add(self, latency: float) -> None:
        """The first frames wait for the model to be built, which counts only if there is no other frame."""
        if not self.frames:
            self._start = time.perf_counter()
        else:
            latency = min(latency, time.perf_counter() - self._start)
        if self.frames == 1:
            self._latencies.clear()
        self.frames, self._latest = self.frames + 1, time.perf_counter()
        self._latencies[float(f"{latency:.3g}")] += 1

    def include(self, other: "Summary") -> None:
        """Another machine may have made it, so the time counts from when the first one arrives."""
        if not self.frames:
            self._start = time.perf_counter() - (other._latest - other._start)
        self.frames += other.frames
        self._latencies.update(other._latencies)

    def line(self, device: object, dropped: int, written: list[str]) -> str:
        parts = [f"{self.frames} frames"]
        if self.frames:
            median = self._median_latency()
            seconds = median + time.perf_counter() - self._start  # the median stands for the first frame
            parts += [f"{self.frames / seconds:.1f} frames/s", f"median latency {1e3 * median:.2f} ms"]
        return (
            ", ".join([*parts, f"on {device}"])
            + (f"; dropped {dropped}" if dropped else "")
            + (f"; wrote {', '.join(written)}" if written else "")
        )

    def _median_latency(self) -> float:
        latencies = sorted(self._latencies)
        so_far = accumulate(self._latencies[latency] for latency in latencies)
        return next(
            latency
            for latency, count in zip(latencies, so_far, strict=True)
            if 2 * count >= self._latencies.total()
        )
