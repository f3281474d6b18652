"""A SoftHSM token of the test's own."""

import re
import subprocess

MODULE = "/usr/lib/softhsm/libsofthsm2.so"
PIN = "pin-7391-s3cret"


class Hsm:
    """Programs find it through SOFTHSM2_CONF, which `setenv` must put into their environment."""

    def __init__(self, directory, setenv):
        (directory / "tokens").mkdir(parents=True)
        self.dir, self.pin_file = directory, directory / "pin"
        (directory / "softhsm2.conf").write_text(f"directories.tokendir = {directory}/tokens\n")
        setenv("SOFTHSM2_CONF", str(directory / "softhsm2.conf"))
        self.pin_file.write_text(PIN + "\n")
        self.uri = self.add_token("region keys")

    def add_token(self, label):
        command = ["softhsm2-util", "--init-token", "--free", "--label", label, "--pin", PIN, "--so-pin", "officer"]
        subprocess.run(command, check=True, capture_output=True)
        return f"pkcs11:token={label.replace(' ', '%20')}?module-path={MODULE}&pin-source=file:{self.pin_file}"

    def secrets(self):
        """The label and the access flags of each private or secret key, as OpenSC's pkcs11-tool shows them."""
        command = ["pkcs11-tool", "--module", MODULE, "--token-label", "region keys", "--pin", PIN, "--list-objects"]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        found = re.findall(r"^(?:Private|Secret) Key Object.*?label: +(.*?)\n.*?Access: +(.*?)\n", listing, re.S | re.M)
        return sorted((label, set(access.split(", "))) for label, access in found)
