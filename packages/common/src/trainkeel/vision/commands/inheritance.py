"""The `data.` section that a later command takes over from a trained model, and what it may not change there."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from trainkeel.commands.user_code import PYTHON_OBJECT
from trainkeel.config import absolute_paths, to_dict
from trainkeel.config.run_keys import HasRun
from trainkeel.errors import UserError
from trainkeel.vision.data.config import DataConfig


class HasData(HasRun, Protocol):
    """The config of an image package."""

    @property
    def data(self) -> DataConfig: ...


C = TypeVar("C", bound=HasData)


def load_stage_two_config(trained: DataConfig, load: Callable[[dict[str, Any]], C], own_data: bool) -> C:
    """Load the config of a second stage, whose `data.` keys default to those of the first stage.

    Args:
        trained: The `data.` section of the first stage's stored config.
        load: Loads the second stage's preset, config files and overrides on top of the given `data.` keys.
        own_data: Whether the caller passes the images as a Python object.

    Returns:
        What `load` returns. If the second stage has another source, it does not inherit the keys that belong to the
        first one's.

    Raises:
        UserError: The config would hold out images that the first stage was trained on.
    """
    keys = to_dict(trained)
    source = absolute_paths(load(keys), {"data": ["source"]}).data.source
    new_source = trained.source != (PYTHON_OBJECT if own_data else source)
    config = load(inherited_data(keys, new_source))
    if not new_source:
        refuse_seen_examples(trained, replace(config.data, source=trained.source))
    return config


def inherited_data(data: Mapping[str, Any], new_source: bool) -> dict[str, Any]:
    """Return a stored run's `data.` keys. If its source is replaced, the keys that belong to that source are reset."""
    return {**data, "eval_source": None, "source_kwargs": {}} if new_source else dict(data)


def refuse_seen_examples(trained: DataConfig, asked: DataConfig) -> None:
    """Refuse to hold out more of a source than training did, which would pass training examples off as held out."""
    if asked.source != trained.source or asked.eval_source is not None:
        return
    if asked.source and trained.eval_source and asked.eval_fraction:
        raise UserError(f"data.eval_source cannot become null: all of {trained.source} was trained on")
    if asked.eval_fraction > trained.eval_fraction:
        held = f"only {trained.eval_fraction:g} of the data was held out of training"
        raise UserError(f"data.eval_fraction cannot rise to {asked.eval_fraction:g}: {held}")
