"""Making real SMAC and SMACv2 environments by name."""

import importlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError, unknown_name

# SMACv2's races: the chance of each unit, and those that may not make up a whole team.
RACES = {
    "protoss": ({"stalker": 0.45, "zealot": 0.45, "colossus": 0.1}, []),
    "terran": ({"marine": 0.45, "marauder": 0.45, "medivac": 0.1}, ["medivac"]),
    "zerg": ({"zergling": 0.45, "baneling": 0.1, "hydralisk": 0.45}, ["baneling"]),
}
_GENERATED = re.compile(rf"({'|'.join(RACES)})_([1-9]\d?)_vs_([1-9]\d?)")


def make(package: str, name: str, /, seed: int | None = None, **options: Any) -> Any:
    """`package` is smac or smacv2. No game is launched until the first reset."""
    env, maps = _modules(package)
    # The flag's one effect is to tell a time limit from a defeat.
    options = {"continuing_episode": True, "seed": seed} | options
    if type(options.get("difficulty")) is int:  # SMAC's levels are the strings "1" to "A"
        options["difficulty"] = str(options["difficulty"])
    # The registry's 10gen maps are empty until the wrapper has drawn their teams.
    battle = re.sub(r"^10gen_(\w+)$", r"\1_10_vs_10", name)
    if package == "smacv2" and (found := _GENERATED.fullmatch(battle)):
        chosen = _generated(found[1], int(found[2]), int(found[3]))
        return env.StarCraftCapabilityEnvWrapper(**chosen | options)
    if name not in (known := maps.smac_maps.get_smac_map_registry()):
        generated = [f"{race}_5_vs_5" for race in RACES if package == "smacv2"]
        raise unknown_name(f"{package} map", name, [*known, *generated])
    if package == "smacv2" and "capability_config" in options:
        return env.StarCraftCapabilityEnvWrapper(map_name=name, **options)
    return env.StarCraft2Env(map_name=name, **options)


def _modules(package: str) -> tuple[Any, Any]:
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    if spec is None:
        raise _missing(package, f"the {package} package is not installed")
    if not any(Path(folder, "env", "starcraft2").is_dir() for folder in folders):
        raise _missing(
            package,
            f"the installed {package} is not the StarCraft one (PyPI's smac is an unrelated AutoML "
            f"package); remove it with `pip uninstall {package}`",
        )
    try:
        env, maps = (importlib.import_module(f"{package}.env{x}") for x in ("", ".starcraft2.maps"))
        # It fails, naming the folder, unless the game is there.
        game = Path(importlib.import_module("pysc2.run_configs").get().data_dir)
    except Exception as error:
        where = os.environ.get("SC2PATH", "unset")
        raise _missing(
            package, f"StarCraft II cannot start (SC2PATH is {where}): {error}"
        ) from None
    if not (game / "Maps" / "SMAC_Maps").is_dir():
        raise _missing(package, f"there is no {game / 'Maps' / 'SMAC_Maps'}")
    return env, maps


def _missing(package: str, cause: str) -> InputError:
    return InputError(
        f"{cause}.\nTo use {package}/ tasks:\n"
        f"  1. pip install git+https://github.com/oxwhirl/{package}.git\n"
        "     in an environment without the export, tensorboard and wandb extras\n"
        "  2. install StarCraft II, and set SC2PATH to its folder\n"
        f"  3. put the maps from {package}'s releases page in $SC2PATH/Maps/SMAC_Maps\n"
        "The built-in combat/ tasks, such as combat/5m_vs_6m, need none of this."
    )


def _generated(race: str, allies: int, enemies: int) -> dict[str, Any]:
    """The settings of SMACv2's paper."""
    chances, exceptions = RACES[race]
    teams = {
        "dist_type": "weighted_teams",
        "unit_types": list(chances),
        "weights": list(chances.values()),
        "observe": True,
    }
    starts = {"dist_type": "surrounded_and_reflect", "p": 0.5, "map_x": 32, "map_y": 32}
    return {
        "map_name": f"10gen_{race}",
        "obs_own_pos": True,
        "use_unit_ranges": True,
        "min_attack_range": 2,
        "capability_config": {
            "n_units": allies,
            "n_enemies": enemies,
            "team_gen": teams | ({"exception_unit_types": exceptions} if exceptions else {}),
            "start_positions": starts,
        },
    }
