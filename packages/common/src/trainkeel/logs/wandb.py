"""Copies a run's logs to Weights & Biases."""

import io
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import PIL.Image

from trainkeel.errors import UserError, import_extra
from trainkeel.io.atomic import atomic_file, clear_temporaries
from trainkeel.logs.media import Image, Video
from trainkeel.logs.metrics import scalars

log = logging.getLogger(__name__)


def import_wandb() -> Any:
    return import_extra("wandb", "common", "wandb")


class WandbLogger:
    """One W&B run for each run folder, however often that is continued. `project` is `PROJECT` or `ENTITY/PROJECT`."""

    def __init__(self, folder: Path, project: str, config: Mapping[str, Any]) -> None:
        self._wandb, known = import_wandb(), folder / "wandb" / "id"
        if not known.exists():
            clear_temporaries(known.parent)
            with atomic_file(known) as file:
                file.write(uuid.uuid4().hex.encode())
        entity, _, name = project.rpartition("/")
        where = {"entity": entity or None, "project": name, "id": known.read_text(), "dir": folder}
        settings = self._wandb.Settings(console="off", silent=True)
        try:
            self._run = self._wandb.init(
                **where, name=folder.resolve().name, resume="allow", reinit="create_new", settings=settings
            )
        except self._wandb.Error as error:
            raise UserError(f"run.wandb={project}: {error}; WANDB_MODE=offline needs no account") from error
        self._lost = False
        self._run.config.update(config, allow_val_change=True)
        self._first = self._run.step  # W&B cannot go back; the steps that a resume repeats have the same values.

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if step < self._first or self._lost:
            return
        row: dict[str, Any] = scalars(values)
        for name, value in values.items():
            if isinstance(value, Image):
                row[name] = self._wandb.Image(PIL.Image.open(io.BytesIO(value.data)))
            elif isinstance(value, Video):
                row[name] = self._wandb.Video(io.BytesIO(value.data), format="gif")
        with self._may_fail():
            self._run.log(row, step=step)

    def close(self, failed: bool) -> None:
        if not self._lost:
            with self._may_fail():
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _may_fail(self) -> Iterator[None]:
        """Turn an error into a warning. A scheduler's SIGTERM also ends W&B's service, and the run must still save."""
        try:
            yield
        except Exception as error:
            self._lost = True
            log.warning("Weights & Biases has stopped (%r); the run's own logs go on", error)
