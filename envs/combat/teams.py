"""Which kind of unit fills each slot of an episode."""

import torch
from torch import Generator, Tensor

from commrl.envs.combat.battle import Army


class Teams:
    """Draws each episode's kinds of unit, as column indices into `roster.kinds_table`.

    As in SMACv2, the enemies copy the allies' draw.
    """

    def __init__(self, allies: Army, enemies: Army, device: torch.device) -> None:
        self._armies, self._device = (allies, enemies), device
        names = [list(army.kinds) for army in self._armies]
        self._fixed = [
            first + torch.tensor(army.fixed, dtype=torch.long, device=device)
            for army, first in [(allies, 0), (enemies, len(allies.kinds))]
        ]
        self.drawn = bool(allies.drawn or enemies.drawn)
        if not self.drawn:
            return
        army = allies if allies.drawn else enemies
        mix = {
            name: weight for name, weight in zip(army.kinds, army.weights, strict=True) if weight
        }
        self._columns = [
            torch.tensor([first + own.index(name) for name in mix if name in own], device=device)
            for own, first in zip(names, (0, len(allies.kinds)), strict=True)
        ]
        weights = torch.tensor(list(mix.values()), device=device)
        alone = torch.tensor([army.kinds[name].can_win_alone for name in mix], device=device)
        self._chance_cannot_win = float(weights[~alone].sum() / weights.sum())
        # Three distributions: before the first unit that can win alone, at it, and after it.
        chances = torch.stack([weights * ~alone, weights * alone, weights]).cumsum(1)
        self._cumulative = chances / chances[:, -1:].clamp(min=1e-9)

    def draw(self, count: int, generator: Generator) -> Tensor:
        """The kind in each slot, `[count, U]`."""
        sides = [fixed.expand(count, -1) for fixed in self._fixed]
        if self.drawn:
            allies, enemies = (army.drawn for army in self._armies)
            sizes = [size for size in (allies, enemies - allies) if size > 0]
            picks = torch.cat([self._team(count, size, generator) for size in sizes], 1)
            for side, size in enumerate((allies, enemies)):
                if size:
                    sides[side] = torch.cat([sides[side], self._columns[side][picks[:, :size]]], 1)
        return torch.cat(sides, 1)

    def _team(self, count: int, size: int, generator: Generator) -> Tensor:
        """Draw `size` kinds independently, conditioned on at least one that can win alone.

        This equals redrawing invalid teams, with no loop: it draws the slot of the first such unit,
        and then each slot's kind given that.
        """
        uniform = torch.rand(count, size + 1, 1, generator=generator, device=self._device)
        slot = torch.arange(size, device=self._device)
        first_by = (1 - self._chance_cannot_win ** (slot + 1)) / (1 - self._chance_cannot_win**size)
        first = (uniform[:, 0] >= first_by[:-1]).sum(1, keepdim=True)
        return (uniform[:, 1:] >= self._cumulative[(slot - first).sign() + 1][..., :-1]).sum(-1)
