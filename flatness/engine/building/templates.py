"""An export whose weights can be replaced, which takes a fraction of the time of exporting again."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flatness.engine.model import exports

WEIGHTS = "model/data/weights/"
CONSTANTS = "model/data/constants/model_constants_config.json"


class Template:
    """Raises a LookupError for a file that does not hold each weight as its plain bytes, as TorchScript does not."""

    def __init__(self, path: Path, source: nn.Module) -> None:
        with zipfile.ZipFile(path) as archive:
            self._constants = {*json.loads(archive.read(CONSTANTS))["config"]}
            listed = json.loads(archive.read(f"{WEIGHTS}model_weights_config.json"))["config"]
            self._members: dict[zipfile.ZipInfo, Any] = {each: archive.read(each) for each in archive.infolist()}
            members = {name: archive.getinfo(WEIGHTS + entry["path_name"]) for name, entry in listed.items()}
        self.module, self._fixed = exports.load(path), self._fixed_in(source)
        tensors = _tensors(self.module)
        self._weights = {name: tensors[name] for name in members}
        for name, member in members.items():
            # This shares the tensor's memory, so it follows the module's weights.
            content = torch.empty(0, dtype=torch.uint8).set_(tensors[name].untyped_storage()).numpy().data
            if bytes(content) != bytes(self._members[member]):
                raise LookupError(name)
            self._members[member] = content

    @torch.no_grad()
    def take_weights(self, module: nn.Module) -> None:
        if self._fixed_in(module) != self._fixed:
            raise LookupError("constants")
        tensors = _tensors(module)
        for name in {*self._weights, *dict(module.named_parameters())}:
            if self._weights[name].shape != tensors[name].shape:
                raise LookupError(name)
            self._weights[name].copy_(tensors[name])

    def write(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in self._members.items():
                archive.writestr(member, content)

    def _fixed_in(self, module: nn.Module) -> dict[str, object]:
        """What an export writes into its graph. A few images may not show that one of these has changed."""
        fixed: dict[str, object] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            for name, value in (vars(part) | part._buffers).items():
                if isinstance(value, Tensor) and f"{path}.{name}".lstrip(".") in self._constants:
                    fixed[f"{path}.{name}"] = value.numpy(force=True).tobytes()
                elif isinstance(value, int | float | str) and not name.startswith("_"):  # not a metric's counter
                    fixed[f"{path}.{name}"] = value
        return fixed


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
