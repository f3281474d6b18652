"""What the tests of the store share."""

import subprocess

from harness.processes import PATIENCE, TENANTRY

QUEUE = "/queue/T.acme.orders"
PERSISTENT = {"persistent": "true"}


def drain(client, queue):
    client.subscribe(queue)
    client.send(queue, "marker")
    return [message.text for message in client.receive_through("marker")[:-1]]


def store(command, data, *more):
    """The exit status of `tenantry store`, and all that it printed."""
    arguments = [TENANTRY, "store", command, "--data", data, *more]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE)
    return done.returncode, done.stdout


def files(data):
    return {path.name: path.read_bytes() for path in data.iterdir()}


def disk_use(data):
    """`du` goes on past a file that the broker deletes meanwhile."""
    return int(subprocess.run(["du", "-sB1", data], capture_output=True).stdout.split()[0])


def flip(data, text):
    """Changes one bit where the files hold `text`, and gives that file's name."""
    (name, at), *others = [(name, held.find(text)) for name, held in files(data).items() if text in held]
    assert not others
    with (data / name).open("r+b") as file:
        file.seek(at)
        file.write(bytes([text[0] ^ 1]))
    return name
