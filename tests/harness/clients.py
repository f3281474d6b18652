"""What the clients of every protocol have in common. Destinations are written as in STOMP."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from harness.processes import PATIENCE


class Refused(Exception):
    """The broker refused a connection or an operation."""


@dataclass
class Message:
    data: bytes
    headers: dict
    # The header lines as they came, repeats included, if the client keeps them.
    lines: Sequence[str] = ()

    @property
    def text(self):
        return self.data.decode()

    @property
    def stamps(self):
        return self.headers.get("JMSXUserID"), self.headers.get("cresco_tenant")


class Client:
    def poll(self, timeout):
        """The next message of any subscription, or None."""
        raise NotImplementedError

    def receive(self):
        message = self.poll(PATIENCE)
        assert message, "no message arrived"
        return message

    def receive_through(self, text):
        """The messages up to and including the first that holds `text`."""
        messages = [self.receive()]
        while text not in messages[-1].text + str(messages[-1].headers):
            messages.append(self.poll(PATIENCE))
            assert messages[-1], f"no message holds {text!r}: {messages[:-1]}"
        return messages

    def rest_of(self, queue):
        """What is left in a queue: the messages that come before a marker that is sent now."""
        self.send(queue, "marker", persistent=True)
        self.subscribe(queue)
        return self.receive_through("marker")[:-1]


def is_refused(client, destination):
    """Whether a send is refused."""
    try:
        client.send(destination, "is anyone there?")
    except Refused:
        return True
    return False


def denied(client, write=(), read=()):
    """Checks that policy denies the client each of these."""
    for destination in write:
        with pytest.raises(Refused, match="DENY WRITE"):
            client.send(destination, "intruder")
    for destination in read:
        with pytest.raises(Refused, match="DENY READ"):
            client.subscribe(destination)
