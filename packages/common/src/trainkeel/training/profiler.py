"""`run.profile`, which traces a few steps and says where their time goes."""

import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from trainkeel.io.atomic import atomic_file, to_json, write_json
from trainkeel.logs.phases import Timeline, recording
from trainkeel.logs.profiles import SUMMARY, TRACE, describe, next_profile_folder

log = logging.getLogger(__name__)
WARM_UP_STEPS = 5  # The first steps of a start compile, allocate and start workers, so they are not typical.
LISTED_OPERATORS = 10


class Profiler:
    """A context that profiles `count` steps of the loop, after a warm-up.

    Args:
        count: The number of steps. With 0, nothing is profiled.
        steps: The steps that the loop is about to run. If they are few, the warm-up is cut short.
        folder: The run folder. With None, the summary is only logged.
    """

    def __init__(self, count: int, steps: range, folder: Path | None) -> None:
        warm_up = min(WARM_UP_STEPS, max(len(steps) - count, 0))
        self._steps, self._folder = steps[warm_up : warm_up + count], folder
        self._timeline: Timeline | None = None
        self._operators: _TorchProfiler | None = None
        self._last_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.finish(report=error[0] is None)

    def before(self, step: int) -> None:
        """Start or finish the profile, if this is the step for that."""
        if step in self._steps:
            if self._timeline is None:
                self._start()
            self._last_step = step
        else:
            self.finish()

    def _start(self) -> None:
        if (torch := sys.modules.get("torch")) is None:
            self._timeline = Timeline()
        else:
            self._operators = _TorchProfiler(torch)
            self._timeline = Timeline(torch.profiler.record_function)
        recording.set(self._timeline)
        self._began = time.perf_counter()

    def finish(self, report: bool = True) -> None:
        """End the profile if it is running. With `report`, log its summary and write its files."""
        if (timeline := self._timeline) is None:
            return
        self._timeline = None
        recording.set(None)
        ended = self._operators.stop() if self._operators else time.perf_counter()
        if report:
            summary = self._summary(timeline, ended - self._began)
            log.info("%s", describe(summary))
            if self._folder is not None:
                folder = next_profile_folder(self._folder)
                self._write_trace(timeline, folder / TRACE)
                write_json(folder / SUMMARY, summary)
                log.info("trace: %s", folder / TRACE)
        self._operators = None  # Its events can take much memory.

    def _summary(self, timeline: Timeline, total: float) -> dict[str, Any]:
        count = self._last_step - self._steps.start + 1

        def rows(kind: str, seconds: dict[str, float]) -> list[dict[str, Any]]:
            ordered = sorted(seconds.items(), key=lambda item: -item[1])
            return [
                {kind: name, "ms_per_step": round(1000 * spent / count, 3), "percent": round(100 * spent / total, 1)}
                for name, spent in ordered
            ]

        phases = timeline.seconds | {"other": total - sum(timeline.seconds.values())}
        if "data wait" not in phases:  # The trainer does not mark its loading, which does not mean that it has none.
            phases["step with its data"] = phases.pop("step")
        operators = self._operators.seconds() if self._operators else {}
        return {
            "first_step": self._steps.start,
            "last_step": self._last_step,
            "ms_per_step": 1000 * total / count,
            "phases": rows("phase", phases),
            "operators": rows("operator", operators)[:LISTED_OPERATORS],
        }

    def _write_trace(self, timeline: Timeline, path: Path) -> None:
        """Write the trace in Chrome's format, whose times are in microseconds."""
        if self._operators:
            self._operators.export(path)
            return
        events = [
            {"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * (began - self._began), "dur": 1e6 * length}
            for name, began, length in timeline.spans
        ]
        with atomic_file(path) as file:
            file.write(to_json({"traceEvents": events}).encode())


class _TorchProfiler:
    """torch's profiler, started at once. It waits for a GPU only at its two ends, to keep the usual overlap."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._on_gpu = torch, torch.cuda.is_initialized()
        kinds = torch.profiler.ProfilerActivity
        self._profile = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU])
        self._wait_for_gpu()
        self._profile.start()

    def stop(self) -> float:
        """Stop, and return the time at which the last step's work ended."""
        self._wait_for_gpu()
        ended = time.perf_counter()
        self._profile.stop()
        return ended

    def seconds(self) -> dict[str, float]:
        """Return the time of each operator without that of the operators it calls. On a GPU, these are its kernels."""
        events = self._profile.key_averages()
        if self._on_gpu:
            kernels = (event for event in events if event.device_type == self._torch.autograd.DeviceType.CUDA)
            return {event.key: event.self_device_time_total / 1e6 for event in kernels if not event.is_user_annotation}
        return {event.key: event.self_cpu_time_total / 1e6 for event in events if not event.is_user_annotation}

    def export(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder, atomic_file(path) as file:
            self._profile.export_chrome_trace(f"{folder}/{TRACE}")
            with Path(folder, TRACE).open("rb") as trace:
                shutil.copyfileobj(trace, file)

    def _wait_for_gpu(self) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()
