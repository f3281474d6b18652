"""A stomp.py worker that places each line of its input as an order, and follows some destinations.

Usage: till.py HOST PORT DESTINATION...
"""

import sys

import stomp


class Listener(stomp.ConnectionListener):
    def on_message(self, frame):
        print("got", frame.headers["destination"], frame.body, flush=True)
        till.ack(frame.headers["ack"])

    def on_receipt(self, frame):
        print("ready", flush=True)

    def on_error(self, frame):
        print("error", frame.headers.get("message"), flush=True)

    def on_disconnected(self):
        print("disconnected", flush=True)


host, port, *destinations = sys.argv[1:]
till = stomp.Connection12([(host, int(port))], auto_content_length=False)
till.set_listener("", Listener())
till.connect(wait=True, headers={"client-id": "till-1"})
for destination in destinations:
    receipt = {"receipt": "subscribed"} if destination == destinations[-1] else {}
    till.subscribe(destination, id=destination, ack="client-individual", headers=receipt)
for line in sys.stdin:
    till.send("/queue/orders", line.strip(), persistent="true")
