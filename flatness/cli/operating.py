"""Commands that run and look after a service."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import flatness
from flatness.cli.display import show, show_list
from flatness.cli.options import AsJson, Server
from flatness.reports.wording import Table

DataDir = Annotated[Path | None, Option(metavar="DIR", help="For the files, and by default the database and broker.")]
Database = Annotated[str | None, Option(metavar="URL", help="postgresql://USER@HOST/NAME. Default: SQLite.")]
Device = Annotated[str | None, Option(help="cpu or cuda:N. Default: the first GPU that works, or else the CPU.")]


def serve(
    host: str = "127.0.0.1",
    port: int = 8000,
    data_dir: DataDir = None,
    workers: Annotated[int | None, Option(min=0, max=256, help="Default: one per GPU, or else one.")] = None,
    broker: Annotated[str | None, Option(metavar="URL", help="redis://HOST:PORT/0. Default: a folder.")] = None,
    database: Database = None,
    adopt: Annotated[
        bool, Option("--adopt", help="Pair the data folder with this database, whichever it had.")
    ] = False,
) -> None:
    """Start the server and its workers. Ctrl-C stops them all, and queued jobs wait for the next start."""
    from flatness.cli.supervisor import supervise

    raise Exit(
        supervise(workers, host=host, port=port, data_dir=data_dir, broker=broker, database=database, adopt=adopt)
    )


def worker(
    server: Annotated[str, Option(metavar="URL")],
    broker: Annotated[str, Option(metavar="URL", help="The same as the server's.")],
    device: Device = None,
) -> None:
    """Run jobs for a server, one at a time. Its token is FLATNESS_TOKEN."""
    from flatness.cli.supervisor import become
    from flatness.client.connection import find_token

    become("worker", server=server, broker=broker, device=device, token=find_token(server))


def workers(server: Server = None, as_json: AsJson = False) -> None:
    """List the live workers."""
    with flatness.Client(server) as client:
        show_list(client.workers(), ("name", "device", "busy", "confined", "matches_server", "seen"), as_json=as_json)


def cleanup(
    older_than: Annotated[
        float, Option(metavar="DAYS", min=0, help="Since a checkpoint was last used, or points were made.")
    ],
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    server: Server = None,
) -> None:
    """Delete unused checkpoints and old jobs' points, in every project (admin). Baselines and results stay."""
    with flatness.Client(server) as client:
        cleaned = client.clean_up(older_than, dry_run=dry_run)
    what = f"{cleaned.checkpoints} checkpoints and the points of {cleaned.points} jobs"
    show(f"{'Would delete' if dry_run else 'Deleted'} {what}: {cleaned.bytes / 1e6:.1f} MB.")


def backup(folder: Path, data_dir: DataDir = None, database: Database = None) -> None:
    """Copy the database and the files into a new folder. The server may be running."""
    from flatness.cli.supervisor import become

    become("app", "backup", str(folder), data_dir=data_dir, database=database)


def restore(folder: Path, data_dir: DataDir = None, database: Database = None) -> None:
    """Fill an empty database and data folder from a backup."""
    from flatness.cli.supervisor import become

    become("app", "restore", str(folder), data_dir=data_dir, database=database)


def doctor(
    server: Annotated[str | None, Option(metavar="URL", help="Also examine this server.")] = None,
    broker: Annotated[str | None, Option(metavar="URL", help="Also try this broker.")] = None,
    device: Device = None,
) -> None:
    """Examine this machine, and say what to mend. Exit status 2 if something would stop jobs."""
    from flatness.cli.doctor import examine

    findings = list(examine(server, broker, device))
    show(Table("", ("Part", "State", "Finding"), [*findings]))
    raise Exit(2 if any(finding.state == "failed" for finding in findings) else 0)
