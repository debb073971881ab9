"""Fine-tuning: a run that starts from a trained team."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from commrl.core.errors import InputError
from commrl.core.settings import as_record, flatten
from commrl.pipelines.run.folder import RunFolder

_SHAPING = ("model.", "message.", "gate.", "receiver.", "novelty.", "gin.", "own.", "train.guess_")
_COPIES = ("policy.", "target_policy.")


def inherited(folder: RunFolder, method: str) -> dict[str, Any]:
    """The settings that shaped its team, for a new run to have unless it says otherwise."""
    stored = folder.read_config()[0]
    if stored.method != method:
        raise InputError(f"{folder.path} holds a team of {stored.method}, not of {method}")
    settings = flatten(as_record(stored)).items()
    shaping = {name: x for name, x in settings if name.startswith(_SHAPING)}
    return shaping | {"learner": stored.learner}


def for_team_size(
    saved: Mapping[str, Tensor], fresh: Mapping[str, Tensor], before: int, now: int
) -> dict[str, Tensor]:
    """Resize weights that have a row for each agent. Added agents copy the first ones' rows."""

    def resized(name: str, value: Tensor) -> Tensor:
        wanted = fresh.get(name, value).shape
        by_agent = value.shape[:1] == (before,) and wanted == (now, *value.shape[1:])
        return value[[agent % before for agent in range(now)]] if by_agent else value

    return {name: resized(name, value) for name, value in saved.items()}


def take_critics(objects: Mapping[str, Any], folder: RunFolder) -> None:
    """Give the learner the run's mixer or critic if that fits, and its scale of rewards."""
    stored, loss = folder.read_checkpoint(), objects.get("loss")
    if "scaler" in objects and "scaler" in stored:
        objects["scaler"].load_state_dict(stored["scaler"])
    if loss is None:
        return
    own, theirs = loss.state_dict(), stored.get("loss", {})
    learners = [name for name in own if not name.startswith(_COPIES)]
    if all(name in theirs and theirs[name].shape == own[name].shape for name in learners):
        loss.load_state_dict({name: theirs[name] for name in learners}, strict=False)
    if (target := getattr(loss, "target_policy", None)) is not None:
        target.load_state_dict(objects["policy"].state_dict())
