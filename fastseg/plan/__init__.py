"""From a static graph to launches and addresses. A plan allocates no activations and runs nothing."""

from fastseg.plan.explain import explain, fallbacks
from fastseg.plan.planner import Layout, Plan, check_size, plan

__all__ = ["Layout", "Plan", "check_size", "explain", "fallbacks", "plan"]
