"""Training's batches: a whole episode in each environment, or a window of steps."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs.utils import ExplorationType

from commrl.core import keys
from commrl.core.devices import on_host
from commrl.core.internals import tree_map
from commrl.envs import TaskEnv
from commrl.pipelines.learning.episodes import to_state
from commrl.pipelines.learning.journal import Journal
from commrl.pipelines.learning.playing import (
    Lasting,
    Player,
    Position,
    acting,
    as_tensordict,
    inference_mode,
    lasting_part,
    play,
)
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.speed.capture import Captured
from commrl.pipelines.speed.steadiness import Steadiness
from commrl.pipelines.speed.watching import attributes

MOST_CAPTURED_STEPS = 512


class EpisodeCollector(Collector):
    """A TorchRL collector that yields batches `[B, T + 1]`, with exploration on and no gradients.

    Each of the `B` environments plays one whole episode, and `T` is the longest. `VALID` is True
    on real steps. The row after an episode's last step holds its final observation, and "next"
    holds only the reward and the two `terminated` flags. If the env has a `window`, `T` is that,
    and episodes continue from one batch to the next.

    Args:
        env: The batch of environments.
        policy: The policy that acts.
        max_steps: Truncate episodes after this many steps.
        **options: Further arguments of TorchRL's `Collector`.
    """

    def __init__(
        self, env: TaskEnv, policy: Policy, max_steps: int | None = None, **options: Any
    ) -> None:
        self.max_steps, self.lasting = max_steps, Lasting()
        super().__init__(
            env,
            policy,
            frames_per_batch=env.batch_size[0] * env.horizon,
            track_traj_ids=False,
            use_buffers=False,
            return_same_td=True,
            trust_policy=True,
            auto_register_policy_transforms=False,
            **options,
        )
        self.episodes = Running(env)
        self._steadiness = Steadiness()
        self._captured = Captured("Collecting", self._on_device, [env.generator])

    def rollout(self) -> TensorDictBase:
        """Collect one batch."""
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        env, policy = self.env, self.policy
        explore = self.exploration_type == ExplorationType.RANDOM
        if policy.fusion or policy.captures or env.window:
            policy.refresh(now := env.flat())
        if policy.fusion:
            policy.fusion.review(policy, now)
        pure = isinstance(env, TaskEnv) and not env.task.simulated
        if policy.captures and pure and self._captured.active:
            self._steadiness.review(policy, now)
            if self._steps <= MOST_CAPTURED_STEPS and not self._steadiness.unsteady:
                return self._collect_as_graph(explore)
        if not (env.window and isinstance(env, TaskEnv)):  # TorchRL's transforms reset as a whole
            return play(env, policy, explore, self.max_steps, self.lasting, training=explore)
        may_sync = on_host(env.device) or env.task.simulated
        with acting(explore):
            batch, at = self._collect(self.episodes.position(self.lasting), may_sync)
        return self._finish(batch, at)

    @property
    def _steps(self) -> int:
        return self.env.window or self.env.task.steps_kept(self.max_steps) - 1

    def _collect(self, at: Position, may_sync: bool) -> tuple[dict[Any, Any], Position]:
        """A batch from where the last one stopped. Episodes that had ended begin anew."""
        env, graph, windows = self.env, self.policy.graph, bool(self.env.window)
        fresh = ~at.running
        if not may_sync or fresh.any():
            with inference_mode(may_sync):
                env.begin(fresh.squeeze(-1) if windows else None)
        now = env.flat()
        now[keys.IS_INIT] = now[keys.IS_INIT] | fresh.unsqueeze(-1)
        kept = at.running.unsqueeze(-1)
        at = Position(at.state, at.running | fresh, at.length * at.running, at.earned * kept)
        options: dict[str, Any] = {"max_steps": self.max_steps, "restarts": windows}
        player = Player(env, self.policy, at, now, training=True, **options)
        batch = player.rows(self._steps, windowed=windows, may_sync=may_sync)
        for slot, key in graph.carried.items() if windows else ():
            if key not in graph.lasting:
                empty = at.earned.new_zeros(*at.earned.shape[:2], graph.widths[slot])
                first = at.state.get(key, empty).clone()[:, None]
                batch[keys.at_start(key)] = first.expand(-1, self._steps + 1, -1, -1)
        return batch, player.at

    def _finish(self, batch: dict[Any, Any], at: Position) -> TensorDictBase:
        self.lasting.state = lasting_part(self.policy, at.state)
        if self.env.window:
            self.episodes.stop_at(at)
        if self.env.task.drops:
            # The step that the simulator lost is left out, and its episode is not counted.
            lost = batch.pop(keys.DROPPED)
            batch[keys.VALID] = batch[keys.VALID] & ~lost.roll(-1, 1)
            batch[keys.ENDED] = batch[keys.ENDED] & ~lost
        return as_tensordict(batch)

    def _collect_as_graph(self, explore: bool) -> TensorDictBase:
        env, at = self.env, self.episodes.position(self.lasting)
        fixed = [self.policy.graph, self.policy.held, self.max_steps, attributes(env.task)]
        with acting(explore):
            batch, at, env.world = self._captured((at, env.world), [*fixed, self.policy.fusion])
        return self._finish(batch, at)

    def _on_device(self, inputs: tuple[Position, dict[str, Tensor]]) -> Any:
        at, self.env.world = inputs
        batch, at = self._collect(at, may_sync=False)
        return to_state(as_tensordict(batch)), at, self.env.world


class Running:
    """The unfinished episodes that continue in the next window. A checkpoint holds them."""

    def __init__(self, env: TaskEnv) -> None:
        self._env = env
        self._at: Position | None = None
        self._journal = Journal(env) if env.window and env.task.simulated else None

    def position(self, lasting: Lasting) -> Position:
        """Where to continue. All episodes restart at first, and whenever the journal is full."""
        at, journal = self._at, self._journal
        if at is not None and not (journal and journal.is_full(int(at.length.max()))):
            return at
        at = Position.first(
            self._env, {k: x.to(self._env.device) for k, x in lasting.state.items()}
        )
        return at._replace(running=~at.running)

    def stop_at(self, at: Position) -> None:
        self._at = at
        if self._journal:
            self._journal.commit()

    def state_dict(self) -> dict[str, Any]:
        journal = self._journal.state_dict() if self._journal else None
        return {"position": self._at and self._at._asdict(), "journal": journal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["position"]
        self._at = stored and Position(**tree_map(lambda x: x.to(self._env.device), stored))
        if self._journal and not self._journal.replay(state["journal"]):
            self._at = None
