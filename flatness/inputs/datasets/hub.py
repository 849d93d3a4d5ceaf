"""The built-in datasets, from the Hugging Face hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from flatness.errors import FlatnessError, last_line, nearest
from flatness.schema.datasets import BUILT_IN

SPLITS = ("test", "train")
TIMEOUT_SECONDS = 3
BUSY = (429, 503)


def download(name: str, split: str, folder: Path) -> Path:
    """Fetch the Parquet file of a built-in dataset's split into `folder`."""
    if split not in SPLITS:
        raise FlatnessError("unknown_split", f"'{name}' has no split '{split}'. {nearest(split, SPLITS)}")
    repository, config, revision, *_ = BUILT_IN[name]
    file = f"{config}/{split}-00000-of-00001.parquet"
    url = huggingface_hub.hf_hub_url(repository, file, repo_type="dataset", revision=revision)
    try:
        _require_an_answer(url)
        return Path(
            huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision, cache_dir=folder)
        )
    except Exception as error:  # the hub's HTTP library, and with it the exceptions, differs between its versions
        raise FlatnessError(
            "hub_unreachable",
            f"Cannot download '{name}' from the Hugging Face hub ({last_line(error)}). Get {url} on another machine, "
            f"or any .npz, Parquet or ZIP file of the data. Upload it to a server with `flatness datasets upload "
            f"{name} FILE --split {split}` (POST /v1/datasets?name={name}&split={split}), or keep it on this machine "
            f"with `flatness datasets fill {name} FILE --split {split}`.",
            424,
        ) from error


def _require_an_answer(url: str) -> None:
    """The download retries for a long time, which is worth it only if the hub is there and busy."""
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code not in BUSY:
            raise
