"""A paho device that prints each label, and reports that. Usage: printer.py HOST PORT"""

import sys

import paho.mqtt.client as mqtt


def on_message(client, _, message):
    print("got", message.topic, message.payload.decode(), flush=True)
    client.publish("printers/done", message.payload, qos=1)


def on_subscribe(client, _, mid, codes, properties):
    print("error" if codes[0].is_failure else "ready", flush=True)


printer = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "printer-1", clean_session=False)
printer.on_connect = lambda client, *_: client.subscribe("printers/labels", qos=1)
printer.on_subscribe = on_subscribe
printer.on_message = on_message
printer.on_disconnect = lambda *_: print("disconnected", flush=True)
printer.connect(sys.argv[1], int(sys.argv[2]))
printer.loop_forever()
