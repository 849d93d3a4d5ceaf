"""The ASGI application."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

import flatness
from app.access import routes as tokens
from app.checkpoints import routes as checkpoints
from app.checks import routes as checks
from app.datasets import routes as datasets
from app.http.guard import Guard
from app.http.lanes import ORDINARY_THREADS
from app.http.problems import RESPONSES, handle_errors
from app.jobs import routes as jobs
from app.jobs import worker_routes as workers
from app.operations import routes as operations
from app.operations.caretaker import take_care
from app.operations.metrics import RequestTimer, registry_for
from app.pages import forms, sessions
from app.pages import routes as pages
from app.pages.rendering import FOLDER, answer_to
from app.services import Services
from app.studies import routes as studies

DESCRIPTION = "Upload a checkpoint, submit a job, and poll it for robust loss and flatness. Errors follow RFC 9457."


def create_api(services: Services) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        current_default_thread_limiter().total_tokens = ORDINARY_THREADS
        stopping = threading.Event()
        caretaker = threading.Thread(target=take_care, args=(services, stopping), name="caretaker", daemon=True)
        caretaker.start()
        yield
        stopping.set()
        caretaker.join(5)
        services.close()

    api = FastAPIOffline(
        title="flatness", version=flatness.__version__, description=DESCRIPTION, lifespan=lifespan, redoc_url=None
    )
    api.state.services, api.state.registry = services, registry_for(services)
    for module in (checkpoints, datasets, jobs, checks, studies, tokens, workers, operations):
        api.include_router(module.router, responses=RESPONSES)
    api.include_router(sessions.router)
    api.include_router(forms.router)
    api.include_router(pages.router)
    api.mount("/static", StaticFiles(directory=FOLDER / "static"))
    handle_errors(api, answer_to)
    api.add_middleware(Guard, tokens=services.tokens, files=services.files, answer_to=answer_to)
    api.add_middleware(RequestTimer, registry=api.state.registry)
    return api
