"""Chooses the mechanism for a job's budget, and refuses what would void its guarantee."""

from torch import nn

from hansa.aggregate import Aggregator
from hansa.errors import InputError
from hansa.learning.client import Training
from hansa.learning.mechanisms import (
    Central,
    Distributed,
    ForClients,
    ForRecords,
    Mechanism,
    SharedForRecords,
    TreeNoise,
)
from hansa.local import optimizers
from hansa.local.network import Network
from hansa.local.training import LocalTraining
from hansa.privacy import Privacy


def mechanism_for(
    privacy: Privacy, network: Network, train: Training, chosen: Aggregator | None, secure: bool
) -> Mechanism:
    _require_fit_model(network, privacy)
    if privacy.unit == "client":
        return _for_clients(privacy, chosen, secure)(privacy, network, train)
    if not isinstance(train, LocalTraining):
        raise InputError("privacy for records clips each example's gradient, so `train` must be a hansa.LocalTraining")
    if train.batch_size is None:
        raise InputError("a client's number of rows is private, so give `batch_size`, by which noisy sums are divided")
    is_one_sum = chosen is None or repr(chosen) in ("sum()", "mean()", "mean(weighted=False)")
    is_one_gradient = train.steps == 1 and not train.schedule and optimizers.sgd_rate(train.optimizer, network.weights)
    is_shared = secure and is_one_sum and is_one_gradient and privacy.honest > 1
    return (SharedForRecords if is_shared else ForRecords)(privacy, network, train)


def _for_clients(privacy: Privacy, chosen: Aggregator | None, secure: bool) -> type[ForClients]:
    if chosen is not None:
        raise InputError("privacy for clients derives the aggregator from the budget; leave `aggregate` out")
    if not secure:
        return TreeNoise if privacy.tree else Central
    if privacy.tree or privacy.sampling:
        raise InputError(
            "with `secure` the coordinator is not trusted, so it can keep neither a `tree` of noise nor a sample "
            "secret; leave `tree` and `sampling` out"
        )
    return Distributed


def _require_fit_model(network: Network, privacy: Privacy) -> None:
    if network.personal:
        raise InputError("`personal` layers cannot be used under a privacy budget")
    for name, layer in network.template.named_modules():
        mixes_rows = isinstance(layer, nn.modules.batchnorm._BatchNorm) and privacy.unit == "record"
        if mixes_rows or getattr(layer, "track_running_stats", False):
            raise InputError(
                f"the {type(layer).__name__} `{name}` takes statistics over rows, which no noise covers; "
                "use GroupNorm or LayerNorm"
            )
        if getattr(layer, "max_norm", None) is not None and privacy.unit == "record":
            raise InputError(f"`{name}` rescales the weights that rows look up, which no noise covers; drop `max_norm`")
