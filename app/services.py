"""The server's parts, put together once."""

from typing import Annotated

from fastapi import Depends, Request

from app.access.tokens import Tokens
from app.checkpoints.service import Checkpoints
from app.checks.baselines import Baselines
from app.checks.service import Checks
from app.datasets.service import Datasets
from app.http.waiting import Endings
from app.http.workshop import Workshop
from app.jobs.leases import Leases
from app.jobs.points import Points
from app.jobs.queue import Queue
from app.jobs.service import Jobs
from app.jobs.wakeups import Wakeups
from app.storage.database import Database
from app.storage.files import Files
from app.storage.pairing import pair
from app.studies.service import Studies
from flatness.service.settings import ServerSettings


class Services:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.files = Files(settings.data_dir, settings.disk_reserve_bytes)
        self.files.prepare()
        self.database = Database(settings.database_url)
        try:
            pair(self.database, self.files, adopts=settings.adopt)
        except BaseException:
            self.database.close()
            raise
        self.workshop = Workshop(self.database, settings.database_url)
        self.wakeups, self.endings = Wakeups(settings.broker_url), Endings()
        queue = Queue(settings, self.wakeups, self.endings, self.files)
        self.tokens = Tokens(self.database, settings)
        self.checkpoints = Checkpoints(self.database, self.files)
        self.datasets = Datasets(self.database, self.files)
        self.points = Points(self.database, self.files, settings.max_upload_bytes)
        self.jobs = Jobs(self.database, queue, self.datasets, self.points)
        self.baselines = Baselines(self.database)
        self.checks = Checks(self.database, queue, self.datasets)
        self.studies = Studies(self.database, queue, self.datasets)
        self.leases = Leases(self.database, queue, self.files, settings, self.checks.follow)
        self.leases.adopt_queued()
        self.studies.renew_unfinished()

    def advance(self) -> None:
        """Take the steps of checks and studies that were waiting for jobs to end."""
        self.checks.advance()
        self.studies.advance()

    def close(self) -> None:
        self.wakeups.close()
        self.workshop.close()
        self.database.close()


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Served = Annotated[Services, Depends(_services)]
