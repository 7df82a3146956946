"""Fixes a bug in a sandbox as an agent would, and then takes everything back."""

import io
import os
import sys
import tarfile
from pathlib import Path
from typing import TypeVar

from computerd_client import AuthenticatedClient
from computerd_client.api.files import edit, search, write_archive
from computerd_client.api.jobs import run, undo_job
from computerd_client.api.snapshots import diff, restore_snapshot, take_snapshot
from computerd_client.models import EditRequest, JobResult, NewJob, Problem, Replacement
from computerd_client.types import File

T = TypeVar("T")
BUG, FIX = "(len(numbers) + 1)", "len(numbers)"


def ok(answer: T | Problem | None) -> T:
    """Every call gives its own type, or a Problem."""
    if answer is None or isinstance(answer, Problem):
        sys.exit(f"refused: {answer}")
    return answer


def archive(directory: Path) -> File:
    payload = io.BytesIO()
    with tarfile.open(fileobj=payload, mode="w") as tar:
        tar.add(directory, arcname=".")
    payload.seek(0)
    return File(payload)


def run_tests(client: AuthenticatedClient) -> JobResult:
    job = NewJob(argv=["python3", "-m", "unittest"], cwd="project", undoable=True)
    result = ok(run.sync(client=client, body=job))
    print("tests:", result.stderr.splitlines()[-1])
    return result


def main() -> None:
    client = AuthenticatedClient(
        os.environ.get("COMPUTERD_URL", "http://127.0.0.1:45678"),
        token=os.environ.get("RPC_CLIENT_SECRET", "none"),
    )
    project = archive(Path(__file__).parent / "project")
    ok(write_archive.sync("project", client=client, body=project))
    start = ok(take_snapshot.sync(client=client))

    failed = run_tests(client)
    # The run left Python's caches behind.
    undone = ok(undo_job.sync(failed.id, client=client))
    print("undone:", *(change.path for change in undone.changes))

    found = ok(search.sync(client=client, pattern=BUG, literal=True, path="project"))
    for match in found.matches:
        print(f"found: {match.path}:{match.line}")
        fix = EditRequest(edits=[Replacement(old=BUG, new=FIX)])
        ok(edit.sync(match.path, client=client, body=fix))
    run_tests(client)

    print(ok(diff.sync(client=client, from_=start.id, path=["project/stats.py"])))
    ok(restore_snapshot.sync(start.id, client=client))


if __name__ == "__main__":
    main()
