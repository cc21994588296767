"""The benchmarks use internal modules, so a change of those can break them."""

import asyncio
import pkgutil
from importlib import import_module

import pytest

import benchmarks
from benchmarks import model_requests

MODULE_NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULE_NAMES)
def test_benchmark_module_imports_and_describes_itself(name):
    assert import_module(f"benchmarks.{name}").__doc__


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_model_route_needs_under_half_the_requests_of_any_other_policy():
    scores = asyncio.run(model_requests.score_policies([model_requests.Day(0)], "x" * 2000))
    request_counts = {name: score.count_requests(3) for name, score in scores.items()}
    others = [count for name, count in request_counts.items() if "wake-daemon" not in name]
    assert request_counts["wake-daemon"] < min(others) / 2
