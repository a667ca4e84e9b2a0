"""Starting a new run from what an earlier one learned."""

from typing import Any

from torch import nn

from hansa.errors import InputError
from hansa.files import PathLike
from hansa.learning.folder import RunFolder
from hansa.learning.run import Run
from hansa.local.network import Network, tensors_of
from hansa.runs.containers import shaped_like

Source = nn.Module | Run | PathLike


def slots_of(model: nn.Module, network: Network) -> dict[str, Any]:
    """Reads a model's tensors as the slots of a job."""
    tensors = tensors_of(model)
    slots = {part: getattr(network, part) for part in ("weights", "buffers", "personal")}
    for name, initial in (item for slot in slots.values() for item in slot.items()):
        if name not in tensors or tensors[name].shape != initial.shape:
            raise InputError(f"this model does not fit the job: it has no `{name}` of shape {list(initial.shape)}")
    return {
        part: {name: tensors[name].detach().to(t, copy=True) for name, t in slot.items()}
        for part, slot in slots.items()
    }


def warmed(state: dict[str, Any], source: Source, network: Network, settings: dict[str, Any]) -> dict[str, Any]:
    """Takes over the shared model and, from a run with the same `finalize`, the server optimizer's state."""
    if isinstance(source, nn.Module):
        earlier, same_optimizer = slots_of(source, network), False
    else:
        earlier, stored = _stored(source)
        same_optimizer = stored["job"].get("finalize") == settings["job"].get("finalize")
    names = ["weights", "buffers", *(name for name in state if same_optimizer and name.startswith("finalize/"))]
    try:
        return state | shaped_like({name: earlier.get(name) for name in names}, {name: state[name] for name in names})
    except InputError as error:
        raise InputError(f"`start` does not fit the job: {error}") from None


def _stored(source: Run | PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(source, Run):
        return source.state | source.model_slots, source._settings
    folder = RunFolder(source)
    settings = folder.settings()
    if (progress := folder.latest()) is None:
        raise InputError(f"{folder.path} has no checkpoint to start from")
    return progress.state | (progress.best if folder.keeps_best else {}), settings
