"""From a static graph to launches and addresses. A plan allocates no activations and runs nothing."""

from fastseg.plan.choice import Policy
from fastseg.plan.explain import Fallback, explain, fallbacks
from fastseg.plan.planner import Layout, Plan, Task, check_size, plan

__all__ = ["Fallback", "Layout", "Plan", "Policy", "Task", "check_size", "explain", "fallbacks", "plan"]
