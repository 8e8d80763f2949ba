"""Throw-away certificate authorities, made with the openssl command."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Certificate:
    cert: Path
    key: Path

    def issue(self, name, hosts="DNS:localhost,IP:127.0.0.1"):
        """A certificate for a client called `name`, or for a server on loopback."""
        return _create(
            self.cert.parent / f"{self.cert.stem}-{name}",
            name,
            *("-CA", self.cert, "-CAkey", self.key),
            *("-addext", "basicConstraints=CA:FALSE"),
            *("-addext", f"subjectAltName={hosts}"),
        )


def authority(folder, name="authority"):
    return _create(folder / name, name)


def _create(stem, name, *options):
    made = Certificate(stem.with_suffix(".crt"), stem.with_suffix(".key"))
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-out", made.cert, "-keyout", made.key, *options]
    subprocess.run(command, check=True, capture_output=True)
    return made
