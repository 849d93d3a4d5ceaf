"""The settings of the server and of the worker. Each is a FLATNESS_* variable; docs/operations.md lists them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import psutil
from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from flatness.errors import FlatnessError
from flatness.limits import GIB
from flatness.locations import cache_folder, data_folder

Secret = Annotated[SecretStr, Field(min_length=1)]
Device = Annotated[
    str, Field(pattern=r"^(cpu|cuda:[0-9]{1,2})$"), BeforeValidator(lambda name: "cuda:0" if name == "cuda" else name)
]


class Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FLATNESS_", env_ignore_empty=True, allow_inf_nan=False)

    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning"] = "info"
    # Set by whoever starts this process and wants it to end with them.
    parent: int | None = None

    @classmethod
    def load(cls, **given: Any) -> Self:
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            faults = (f"FLATNESS_{str(fault['loc'][0]).upper()}: {fault['msg']}." for fault in error.errors())
            raise FlatnessError("invalid_setting", " ".join(faults)) from None


class ServerSettings(Environment):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    data_dir: Path = Field(default_factory=data_folder)
    database: SecretStr | None = None
    adopt: bool = False
    broker: SecretStr | None = None
    token: Secret | None = None
    worker_token: Secret | None = None
    lease_seconds: float = Field(30, ge=2)
    max_upload_bytes: int = Field(4 * GIB, gt=0)
    max_queued_jobs: int = Field(2000, gt=0)
    max_work: int = Field(50_000_000, gt=0)
    disk_reserve_bytes: int = Field(GIB // 4, ge=0)

    @property
    def database_url(self) -> str:
        return self.database.get_secret_value() if self.database else f"sqlite:///{self.data_dir}/flatness.sqlite"

    @property
    def broker_url(self) -> str:
        return self.broker.get_secret_value() if self.broker else f"filesystem://{self.data_dir.absolute()}/broker"


class SlotSettings(Environment):
    """Where jobs run, and within what limits."""

    device: Device | None = None
    confine: bool = True
    job_seconds: float = Field(24 * 3600, gt=0)
    stall_seconds: float = Field(600, gt=0)
    job_memory_bytes: int = Field(default_factory=lambda: int(0.8 * psutil.virtual_memory().total), gt=0)


class WorkerSettings(SlotSettings):
    server: str
    broker: SecretStr
    token: Secret
    cache_dir: Path = Field(default_factory=cache_folder)
    cache_bytes: int = Field(20 * GIB, ge=0)
    heartbeat_file: Path | None = None
