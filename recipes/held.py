"""A policy in memory, standing in for the folder that it was loaded from."""

import copy
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from commrl.core.errors import InputError
from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, Policy
from commrl.pipelines.run import RunFolder
from commrl.pipelines.run.restoring import Builder


class Origin(NamedTuple):
    """What a policy was loaded from."""

    folder: Path
    config: Config
    recipe: Any
    task: Any

    def __deepcopy__(self, memo: Any) -> Origin:
        return self


class InMemoryRun(RunFolder):
    """Reads as its folder does, but with the weights, parts and settings that the policy has."""

    def __init__(self, policy: Policy) -> None:
        if not isinstance(policy.origin, Origin):
            raise InputError("this policy has no task or settings; get one from api.load or train")
        super().__init__(policy.origin.folder)
        self.policy, self.origin = policy, policy.origin

    def read_config(self) -> tuple[Config, str | None]:
        return self.origin.config, super().read_config()[1]

    def read_checkpoint(self, only: Collection[str] | None = None) -> dict[str, Any]:
        history = super().read_checkpoint(["history"])["history"] | {"settled": {}}
        return {"policy": self.policy.state_dict(), "history": history}

    def read_mode(self) -> bool:
        return self.origin.config.greedy

    def builder(self, built: Builder) -> Builder:
        """Copies of the policy's own parts, unless new settings need the method to build others."""

        def parts(config: Config, env: TaskEnv) -> Parts:
            policy, loaded = self.policy, self.origin.config
            with unrecorded():
                same = (config.env, vars(config.own)) == (loaded.env, vars(loaded.own))
                allowed = config.gate.bits is not None
            if not same or policy.teams > 1:
                return built(config, env)
            now = {field: policy.in_order[place] for field, place in policy.places.items()}
            now.pop("spoke", None)  # not a field: `Parts.policy` adds it again
            if policy.parts.channel is None:
                now.pop("channel", None)
            if allowed:  # the link puts an allowance before the gate
                now["gate"] = now["gate"].module[-1]
            return copy.deepcopy(replace(policy.parts, **now))

        return parts
