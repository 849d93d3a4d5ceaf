"""What a call names, put on the server: models as checkpoints, and of the data only what the work will read."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from flatness.client.collections import Checkpoints, Datasets
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256
from flatness.inputs.datasets import stored
from flatness.inputs.datasets.sources import is_a_name, open_split
from flatness.schema.datasets import BUILT_IN, Data, dataset_name, decoding_in
from flatness.schema.settings import Options, ResolvedOptions
from flatness.subjects import Model, Shape, Subjects, name_of


class Source:
    """A split on this machine, or else one that the server has under a name."""

    def __init__(
        self, datasets: Datasets, checkpoints: Checkpoints, data: Data, subjects: Subjects, asked: Options
    ) -> None:
        self._datasets, self._data = datasets, data
        self._checkpoints, self._subjects, self._asked = checkpoints, subjects, asked
        decoding = decoding_in(subjects.options).changed(split=asked.split)
        self.split = None if is_a_name(data) else open_split(data, decoding, asked.normalize)
        if self.split is None and not decoding.is_plain:
            channels, height, width = self.shape
            if decoding.size not in (None, (height, width)) or decoding.channels not in (None, channels):
                raise FlatnessError(
                    "invalid_request",
                    f"The server's '{data}' is {channels}×{height}×{width}, and cannot be given another `resize`, "
                    "`crop` or `channels`, be they yours or the model's. Give a file, or upload the data in that size.",
                )

    @property
    def shape(self) -> Shape:
        if self.split:
            return self.split.contents.shape
        try:
            return self._datasets.get(str(self._data), split=self._asked.split).shape
        except FlatnessError as error:
            if error.status != 404 or (name := dataset_name(str(self._data))) not in BUILT_IN:
                raise
            return BUILT_IN[name].shape

    def sent(self, jobs: Callable[[int], Sequence[ResolvedOptions]]) -> str:
        """The name under which the server has what the `jobs` for a split of some size need. It is sent only once."""
        if self.split is None:
            return str(self._data)
        stem = Path(self._data).absolute().stem if isinstance(self._data, str | os.PathLike) else ""
        with tempfile.TemporaryDirectory() as folder:
            self.split = stored.save(self.split.part(*jobs(len(self.split))), file := Path(folder, "part"))
            name = f"{re.sub('[^A-Za-z0-9]+', '-', stem).strip('-')[:60] or 'data'}-{file_sha256(file)[:12]}"
            try:
                if not self._datasets.get(name, split=self._asked.split).needs_upload:
                    return name
            except FlatnessError as error:
                if error.status != 404:
                    raise
            return self._datasets.upload(name, file, split=self._asked.split).name

    def checkpoint_of(self, model: Model) -> str:
        """Its id on the server. One that has to be built is exported for these images."""
        with self._subjects.as_file(model, None if self._subjects.is_a_checkpoint(model) else self.shape) as file:
            return self._checkpoints.upload(file, name_of(model)).id
