"""The base of every component: a tensor function with named inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential

from commrl.core.keys import Key


class Part(TensorDictModuleBase):
    """The base of every component: a tensor function with named inputs and outputs.

    Subclass it and define `compute`. It takes one tensor for each key in `reads`, in that order,
    and must accept any leading batch shape `*B` and treat each batch entry alone. A part is a
    `TensorDictModule`, so it can also be called on a tensordict.

    Three members are optional:

    - `adapt(*inputs)` sets thresholds and statistics between collections, without gradients. Its
      inputs are `[samples, width]`: living agents' recent steps, recomputed with the current
      weights. If `adapts_to_steps` is true, they are whole steps, `[steps, N, width]`.
    - `set_progress(share)` is told before each collection how much of the training schedule has
      passed, from 0 to 1.
    - `optimizer_options`, a dictionary of AdamW's arguments, gives the part's parameters an
      optimiser of their own.

    Args:
        reads: The keys of the inputs of `compute`.
        writes: The keys of its outputs.
        carries: The width of each key that is read as recurrent state, `[*B, N, width]`. Such a
            key has its value from the end of the last step, or zeros as an agent's life starts.

    Attributes:
        replayed: If true, the part runs only when acting. Its outputs are stored, and learning
            reads them back, so no gradient passes through it. None means true for a part with no
            trainable parameters that writes `SENT` or `IMPORTANCE`. Any other part runs again in
            learning, where torch's generator gives it the numbers that it drew as it acted.
        lasting: If true, the state that it carries is kept between episodes. It must be replayed.
        per_agent: Declares that it treats every agent alike and alone, so that learning may skip
            dead agents.
        pools_steps: Declares that it judges a whole collection `[B, T]` at once, as a payment may.
            It must feed no action. On padding, it is shown no agent `alive`.
    """

    replayed: bool | None = None
    lasting = False
    per_agent = False
    pools_steps = False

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
        """Read the inputs from `tensordict`, and write the outputs into it."""
        outputs = self.compute(*(tensordict[key] for key in self.in_keys))
        for key, value in zip(self.out_keys, as_tuple(outputs), strict=True):
            tensordict.set(key, value)
        return tensordict

    def remap(self, names: Mapping[Key, Key]) -> Self:
        """Replace the keys that it reads, writes and carries, `{old: new}`, and return self."""
        self.in_keys = [names.get(key, key) for key in self.in_keys]
        self.out_keys = [names.get(key, key) for key in self.out_keys]
        self.carries = {names.get(key, key): width for key, width in self.carries.items()}
        return self


class Chain(TensorDictSequential):
    """Parts that run in order as one component: `Chain(first, second, ...)`.

    Later parts may read what earlier ones write. A policy schedules each part separately, so
    those that do not depend on recurrent state run outside the loop over time.
    """

    def remap(self, names: Mapping[Key, Key]) -> Self:
        """Replace keys in every part, `{old: new}`, and return self."""
        for part in self.module:
            part.remap(names)
        wired = TensorDictSequential(*self.module)
        self.in_keys, self.out_keys = wired.in_keys, wired.out_keys
        return self


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
