"""Ends a run with each median and its ratio to fastseg's."""

import statistics
from collections import defaultdict

import pytest
import torch

torch.backends.cudnn.benchmark = True


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    medians, suite_ratios = defaultdict(dict), defaultdict(list)
    for run in config._benchmarksession.benchmarks:
        if run.stats.data:
            medians[run.group, "test_suite" in run.fullname][run.extra_info["contender"]] = run.stats.median
    terminalreporter.section("median milliseconds, and times fastseg's")
    for (group, in_suite), times in medians.items():
        ours = times.get("fastseg", float("nan"))
        cells = [f"{name} {1e3 * time:9.3f} {time / ours:5.2f}x" for name, time in times.items()]
        terminalreporter.line(f"{group:26}" + " | ".join(cells))
        for name in times.keys() - {"fastseg"} if in_suite and "fastseg" in times else ():
            suite_ratios[name].append(times[name] / ours)
    for name, ratios in sorted(suite_ratios.items()):
        terminalreporter.line(
            f"geometric mean of {len(ratios)} cases against {name}: {statistics.geometric_mean(ratios):.2f}x"
        )
