"""The base of every component: a tensor function with named inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential

from commrl.core.keys import Key


class Part(TensorDictModuleBase):
    """A TensorDictModule whose `compute` maps the tensors it reads to those it writes.

    `compute` takes any leading batch shape and treats each batch entry alone.

    `carries` gives the width of each key that the part reads as state: the value that the key had
    at the end of the last step, or zeros at the start of an agent's life.

    A `replayed` part runs only when acting. Its outputs are stored, and learning reads them back.
    Left as None, it is true of a part with no parameters that writes `sent` or `importance`. Any
    other part runs again in learning, and torch's generator gives it what it drew as it acted.

    What a `lasting` part carries outlives episodes. Such a part must be replayed.

    A `per_agent` part treats every agent alike and alone, so learning may leave out the dead.

    Three members are optional:
    - `adapt(*inputs)` sets thresholds and statistics between collections. Its inputs are
      [samples, width]: living agents' recent steps, recomputed with the current weights. With
      `adapts_to_steps` they are whole steps, [steps, N, width].
    - `set_progress(share)` follows a schedule.
    - `optimizer_options` gives the part's parameters an AdamW of their own.
    """

    replayed: bool | None = None
    lasting = False
    per_agent = False

    def __init__(
        self, reads: Sequence[Key], writes: Sequence[Key], carries: Mapping[Key, int] | None = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = list(reads), list(writes)
        self.carries = dict(carries or {})

    def compute(self, *inputs: Any, **unused: Any) -> Any:
        """Return a tensor, or a tuple with one for each key written."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        outputs = self.compute(*(tensordict[key] for key in self.in_keys))
        for key, value in zip(self.out_keys, as_tuple(outputs), strict=True):
            tensordict.set(key, value)
        return tensordict

    def remap(self, names: Mapping[Key, Key]) -> Self:
        """Read and write other keys, in place."""
        self.in_keys = [names.get(key, key) for key in self.in_keys]
        self.out_keys = [names.get(key, key) for key in self.out_keys]
        self.carries = {names.get(key, key): width for key, width in self.carries.items()}
        return self


class Chain(TensorDictSequential):
    """Parts that run in order as one component. A policy schedules each of them separately."""

    def remap(self, names: Mapping[Key, Key]) -> Self:
        """Read and write other keys, in place."""
        for part in self.module:
            part.remap(names)
        wired = TensorDictSequential(*self.module)
        self.in_keys, self.out_keys = wired.in_keys, wired.out_keys
        return self


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
