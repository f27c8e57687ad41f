import pytest

from kvpass.runtime.speculation.step_costs import StepCosts


@pytest.fixture
def cheap_nodes(monkeypatch):
    """Drafts then depend on no clock: a step seems to take an hour, and a node next to nothing."""

    def record(costs, nodes, seconds):
        costs.steps, costs.pace = costs.steps + 1, 3600.0

    monkeypatch.setattr(StepCosts, "record", record)
    monkeypatch.setattr(StepCosts, "factors", lambda costs: [0.0, *(1 + n / 1000 for n in range(14))])
