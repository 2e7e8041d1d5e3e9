"""Parameter groups: which optimizer settings each parameter gets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ortclip import validate
from ortclip.errors import Error, suggestion
from ortclip.globs import matching
from ortclip.optim.optimizers import Optimizer, as_optimizer


@dataclass(init=False)
class Group:
    """Parameters, chosen by glob, with settings of their own: `Group("head.*", lr=1e-2, weight_decay=0)`.

    The setting `optimizer` gives them another optimizer, which takes no setting from the main one.
    """

    params: tuple[str, ...]
    settings: dict[str, Any]

    def __init__(self, params: str | Sequence[str], **settings: Any) -> None:
        self.params, self.settings = validate.strings("A group's params", params), settings
        if not self.params:
            raise Error("A group needs params: one or more globs over parameter names.")

    def applied_to(self, optimizer: Optimizer) -> Optimizer:
        settings = dict(self.settings)
        if "optimizer" in settings:
            optimizer = as_optimizer(settings.pop("optimizer"))
        known = [field.name for field in fields(optimizer)]
        for name in settings.keys() - known:
            raise Error(f"groups: {type(optimizer).__name__} has no setting {name!r}. {suggestion(name, known)}")
        return replace(optimizer, **settings)


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that share all their settings."""

    optimizer: Optimizer
    # The folder of the state, such as "group0/", for each hyperparameter that is not the optimizer's own.
    folders: dict[str, str]
    parameters: list[str]


def param_groups(
    optimizer: Optimizer, groups: Sequence[Group], parameters: Sequence[str], undecayed: Collection[str]
) -> list[ParamGroup]:
    membership: dict[str, int] = {}
    for index, group in enumerate(groups):
        for name in sorted(matching("groups", group.params, parameters, "trainable parameter")):
            if (other := membership.setdefault(name, index)) != index:
                raise Error(f"{name!r} is in two groups: {list(groups[other].params)} and {list(group.params)}.")
    found: dict[tuple[int | None, bool], ParamGroup] = {}
    for name in parameters:
        key = member_of, exempt = membership.get(name), name in undecayed
        if key not in found:
            layers = [] if member_of is None else [(f"group{member_of}/", groups[member_of])]
            layers += [("no_decay/", Group(name, weight_decay=0.0))] if exempt else []
            found[key] = _param_group(optimizer, layers)
        found[key].parameters.append(name)
    return list(found.values())


def _param_group(optimizer: Optimizer, layers: Sequence[tuple[str, Group]]) -> ParamGroup:
    folders: dict[str, str] = {}
    for folder, group in layers:
        optimizer = group.applied_to(optimizer)
        for setting in optimizer.hyperparameters() if "optimizer" in group.settings else group.settings:
            folders |= dict.fromkeys(("beta1", "beta2") if setting == "betas" else (setting,), folder)
    return ParamGroup(optimizer, folders, [])
