"""Components chained into policies."""

from commrl.pipelines.policy.parts import Parts
from commrl.pipelines.policy.policy import Policy

__all__ = ["Parts", "Policy"]
