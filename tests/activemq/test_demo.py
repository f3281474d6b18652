import os
import re
import signal
import socket
from pathlib import Path

from harness.processes import ROOT, Server, free_port
from harness.stomp_client import Stomp
from harness.trust import Identity


def test_the_demo_allows_denies_serves_and_clears_up(world):
    ports = {name: free_port() for name in ("REGION_PORT", "OPENWIRE_PORT", "STOMP_PORT")}
    demo = Server(world.dir / "demo")
    environment = os.environ | {name: str(port) for name, port in ports.items()}
    # A background job starts with SIGINT ignored, and a shell script cannot trap a signal that it inherits as ignored.
    command = ["env", "--default-signal=INT", ROOT / "demo" / "run"]
    demo.spawn(command, "Serving until Ctrl-C", env=environment, start_new_session=True)
    try:
        output = demo.ready().log()
        assert re.findall(r"^  (allowed|denied)", output, re.M) == ["allowed", "denied", "denied", "denied", "allowed"]
        assert "'12 crates' from acme|east|a1" in output

        home = Path(re.search(r"ca\.pem from (.*):", output)[1])
        client = world.closing(Stomp(ports["STOMP_PORT"], Identity(home, "acme", "east", "a1"), home / "ca.pem"))
        client.subscribe("/queue/T.acme.mine")
        client.send("/queue/T.acme.mine", "my own client")
        assert client.receive().text == "my own client"
    finally:
        os.killpg(demo.process.pid, signal.SIGINT)

    assert demo.process.wait(60) == 0
    assert not home.exists()
    for port in ports.values():
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) != 0
