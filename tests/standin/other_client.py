"""Uses a session through paramiko, which shares no code with OpenSSH."""

import glob
import io
import os

import paramiko
from paramiko.common import cMSG_CHANNEL_REQUEST

client = paramiko.SSHClient()
client.set_missing_host_key_policy(paramiko.AutoAddPolicy())
key = glob.glob(os.environ["XDG_CONFIG_HOME"] + "/paddock/ssh/*/id_ed25519")[0]
client.connect("127.0.0.1", 2222, "s", key_filename=key, allow_agent=False, look_for_keys=False)

with client.open_sftp() as sftp:
    sftp.putfo(io.BytesIO(b"from sftp"), "note")
    assert sftp.stat("/workspace/note").st_size == 9

_, output, _ = client.exec_command(
    "trap 'exit 4' TERM; echo $(cat note) $MOOD; sleep 600 & wait", environment={"MOOD": "and env"}
)
print(output.readline().strip())
signal = paramiko.Message()
signal.add_byte(cMSG_CHANNEL_REQUEST)
signal.add_int(output.channel.remote_chanid)
signal.add_string("signal")
signal.add_boolean(False)
signal.add_string("TERM")
client.get_transport()._send_user_message(signal)
print(output.channel.recv_exit_status())
client.close()
