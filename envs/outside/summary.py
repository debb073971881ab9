"""The summary of an outside task that a run prints as it starts."""

from collections.abc import Sequence

from commrl.envs.outside.description import Description

MOST_NAMES = 6


def summarise(
    task: str, found: Description, teams: Sequence[int], why: str, horizon: str, repeatable: bool
) -> list[str]:
    """Describe the task's teams, spaces, horizon, masks, state and success, a line for each."""

    def those(chosen: Sequence[object], one: object) -> str:
        return _few([name for name, x in zip(found.names, chosen, strict=True) if x == one])

    sides = "; ".join(those(teams, team) for team in sorted(set(teams)))
    spaces = [_spaces(found, slot) for slot in range(len(teams))]
    count = max(teams) + 1
    facts = [
        ("teams", f"{count}, {why}: {sides}"),
        *(("spaces", f"{those(spaces, x)}: {x}") for x in list(dict.fromkeys(spaces))[:MOST_NAMES]),
        ("horizon", horizon),
        ("masks", found.origins.get("masks", "none seen, so every action is legal")),
        ("state", f"{found.state_size:,} values, from {found.origins['state']}")
        if found.state_size
        else ("state", "all agents' observations"),
        ("success", found.origins.get("success", "none seen; reported only if an info has it")),
    ]
    if not repeatable:
        facts.append(("seeds", "do not alone decide an episode, so comparisons are not paired"))
    lines = [f"{task} is {found.kind} with {len(teams)} agents"]
    lines += [f"  {name:<8} {text}" for name, text in facts]
    return [line if line.isprintable() else ascii(line) for line in lines]


def _spaces(found: Description, slot: int) -> str:
    fields = found.fields[slot] if found.fields else None
    size = found.obs_size if fields is None else sum(field["size"] for field in fields)
    image = f", with an image of {' x '.join(map(str, found.image))}" if found.image else ""
    return f"observations of {size:,}{image}; actions: {found.actions.spaces[slot]}"


def _few(names: list[str]) -> str:
    rest = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + rest
