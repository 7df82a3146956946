"""One call for each form of body and of answer, through the generated client."""

import io
import sys

from computerd_client import AuthenticatedClient
from computerd_client.api.files import read, remove, write
from computerd_client.api.jobs import events, inspect, output, run
from computerd_client.models import Code, Exit, FileInfo, Job, JobResult, NewJob, Problem
from computerd_client.types import File

client = AuthenticatedClient(sys.argv[1], token=sys.argv[2])
PATH, BYTES = "a b/é?.bin", bytes(range(256))

written = write.sync(PATH, client=client, body=File(io.BytesIO(BYTES)))
assert isinstance(written, FileInfo) and written.size == 256
content = read.sync(PATH, client=client)
assert isinstance(content, File) and content.payload.read() == BYTES
assert remove.sync(PATH, client=client) is None
missing = read.sync(PATH, client=client)
assert isinstance(missing, Problem) and missing.code == Code.NOT_FOUND

result = run.sync(client=client, body=NewJob(argv=["cat"], input_="hi"))
assert isinstance(result, JobResult) and result.stdout == "hi"
job = inspect.sync(result.id, client=client)
assert isinstance(job, Job) and isinstance(job.exit_, Exit) and job.exit_.code == 0
logged = output.sync(result.id, client=client, tail=1)
assert isinstance(logged, File) and logged.payload.read() == b"hi"
stream = events.sync(result.id, client=client)
assert isinstance(stream, str) and "event: exit" in stream
