"""A whole job through the client that openapi-python-client generates."""

import io
import os

from paddock_client import AuthenticatedClient
from paddock_client.api.audit import list_events
from paddock_client.api.files import download_file, download_folder, upload_file
from paddock_client.api.sessions import create_session, delete_session, exec_, get_session
from paddock_client.models import CreateSession, EventApi, ExecRequest, ExecResult, PageEvent, Problem, Session
from paddock_client.types import File

EVERY_BYTE = bytes(range(256))

client = AuthenticatedClient(base_url=os.environ["PADDOCK_URL"], token=os.environ["PADDOCK_TOKEN"])
session = create_session.sync(client=client, body=CreateSession(name="job", memory_mib=512), wait=True)
assert isinstance(session, Session), session

refusal = upload_file.sync("job", client=client, path="in", body=File(payload=io.BytesIO(EVERY_BYTE)))
assert refusal is None, refusal
result = exec_.sync("job", client=client, body=ExecRequest(argv=["sh", "-c", "cat in in >out; echo done"]))
assert isinstance(result, ExecResult) and (result.exit_code, result.stdout) == (0, "done\n"), result
file = download_file.sync("job", client=client, path="out")
assert isinstance(file, File) and file.payload.read() == EVERY_BYTE * 2, file
folder = download_folder.sync("job", client=client, path=".")
assert isinstance(folder, File) and EVERY_BYTE * 2 in folder.payload.read(), folder

events = list_events.sync(client=client, session="job")
assert isinstance(events, PageEvent), events
assert "session.exec" in [event.action for event in events.items if isinstance(event, EventApi)], events

deleted = delete_session.sync("job", client=client, wait=True)
assert isinstance(deleted, Session) and deleted.state == "deleted", deleted
problem = get_session.sync("none", client=client)
assert isinstance(problem, Problem) and problem.code == "not_found", problem
