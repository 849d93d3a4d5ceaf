"""An epoch's figures as a flat dict, and the loggers that take one."""

from collections.abc import Callable
from typing import Any

from flatness.errors import FlatnessError
from flatness.reports.frames import HESSIAN
from flatness.schema.figures import FIGURES
from flatness.schema.results import Result
from flatness.schema.studies import StudiedCheckpoint

Metrics = dict[str, float]
Log = Callable[[Metrics, int], object]  # takes the step too


def metrics_of(entry: StudiedCheckpoint, prefix: str) -> Metrics:
    """The names have only letters, digits, underscores and slashes, which every logger takes."""
    found: Metrics = {"failed": bool(entry.error)}
    if entry.test:
        found |= _figures(entry.test) | {"epsilon": entry.test.settings.epsilon}
    if entry.train:
        found |= {f"train/{name}": value for name, value in _figures(entry.train).items()}
    if gap := entry.figure("robust_loss_gap"):
        found["robust_loss_gap"] = gap.value
    return {"epoch": int(entry.labels["epoch"]), **{f"{prefix}/{name}": float(value) for name, value in found.items()}}


def logs_of(loggers: object) -> list[Log]:
    """They are known by what they do, so that none has to be imported."""
    return [*map(_log_of, loggers if isinstance(loggers, list | tuple) else [] if loggers is None else [loggers])]


def _log_of(logger: Any) -> Log:
    def add_scalars(metrics: Metrics, step: int) -> None:
        for name, value in metrics.items():
            logger.add_scalar(name, value, step)
        logger.flush()

    if hasattr(logger, "log_metrics"):
        return lambda metrics, step: logger.log_metrics(metrics, step=step)
    if hasattr(logger, "add_scalar"):
        return add_scalars
    if callable(logger):
        return lambda metrics, _: logger(metrics)
    raise FlatnessError(
        "invalid_request",
        f"log: A {type(logger).__name__} is no logger. Give TensorBoard's SummaryWriter, the module `mlflow`, a "
        "Lightning logger, or a function of a dict, such as `wandb.log`.",
    )


def _figures(result: Result) -> Metrics:
    """Those that saturation makes meaningless are left out."""
    names = [
        name for name, each in FIGURES.items() if each.kind == "error" or name == "clean_loss" or not result.saturated
    ]
    found = {name: figure.value for name in names if (figure := getattr(result, name))}
    found |= {f"clean_{case}_flatness": figure.value for case, figure in result.clean_flatness or ()}
    if result.hessian:
        found |= {f"hessian_{name}": getattr(result.hessian, name) for name in HESSIAN}
    return found | {"saturated": result.saturated}
