"""The server's parts, put together once."""

from typing import Annotated

from fastapi import Depends, Request

from app.access.tokens import Tokens
from app.checkpoints.service import Checkpoints
from app.checks.baselines import Baselines
from app.checks.service import Checks
from app.datasets.service import Datasets
from app.http.waiting import Endings
from app.jobs.leases import Leases
from app.jobs.queue import Queue
from app.jobs.service import Jobs
from app.jobs.wakeups import Wakeups
from app.storage.database import Database
from app.storage.files import Files
from app.studies.service import Studies
from flatness.service.settings import ServerSettings


class Services:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.files = Files(settings.data_dir, settings.disk_reserve_bytes)
        self.database = Database(settings.database_url)
        self.database.migrate()
        self.wakeups, self.endings = Wakeups(settings.broker_url), Endings()
        queue = Queue(settings, self.wakeups, self.endings, lambda session, study: self.studies.follow(session, study))
        self.tokens = Tokens(self.database, settings)
        self.checkpoints = Checkpoints(self.database, self.files)
        self.datasets = Datasets(self.database, self.files)
        self.jobs = Jobs(self.database, queue, self.datasets)
        self.baselines = Baselines(self.database)
        self.checks = Checks(self.database, queue, self.datasets)
        self.studies: Studies = Studies(self.database, queue, self.datasets)
        self.leases = Leases(self.database, queue, settings.lease_seconds, self.checks.follow)
        self.leases.adopt_queued()
        self.studies.renew_unfinished()

    def close(self) -> None:
        self.wakeups.close()
        self.database.engine.dispose()


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Served = Annotated[Services, Depends(_services)]
