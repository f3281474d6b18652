"""Makes the Debian package and the container image of a built `tenantry`, on Debian 12 or later.

The image has no base. It holds the program, this machine's builds of the libraries that it links, and Mozilla's roots.
The same inputs give the same bytes; SOURCE_DATE_EPOCH sets the time that they carry.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from string import Template

DEPLOY = Path(__file__).resolve().parent
EPOCH = int(os.environ.get("SOURCE_DATE_EPOCH", 0))
USER = 10001
STATE = "var/lib/tenantry"
OCI = "application/vnd.oci.image"
# The packages from which the image takes files.
BORROWED = ("ca-certificates", "libc6", "libgcc-s1")
COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/tenantry",
    "fish": "usr/share/fish/vendor_completions.d/tenantry.fish",
    "zsh": "usr/share/zsh/vendor-completions/_tenantry",
}


@dataclass(frozen=True)
class Entry:
    """A file, or a directory if it has no content."""

    content: bytes | None = None
    mode: int = 0o644
    owner: int = 0


def run(*command: str | Path, cwd: Path | None = None) -> str:
    environment = {**os.environ, "SOURCE_DATE_EPOCH": str(EPOCH)}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=cwd, env=environment).stdout


def copy(path: Path, mode: int = 0o644) -> Entry:
    return Entry(path.read_bytes(), mode)


def text(content: str) -> Entry:
    return Entry(content.encode())


def with_parents(entries: dict[str, Entry]) -> list[tuple[str, Entry]]:
    parents = {str(it): Entry(mode=0o755) for name in entries for it in PurePosixPath(name).parents if it.name}
    return sorted({**parents, **entries}.items())


def tar(entries: dict[str, Entry]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, entry in with_parents(entries):
            info = tarfile.TarInfo(name)
            info.type = tarfile.DIRTYPE if entry.content is None else tarfile.REGTYPE
            info.mode, info.uid, info.gid, info.mtime = entry.mode, entry.owner, entry.owner, EPOCH
            info.size = len(entry.content or b"")
            archive.addfile(info, io.BytesIO(entry.content or b""))
    return buffer.getvalue()


def library_dependencies(program: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        # The tool works only within a source package.
        Path(folder, "debian").mkdir()
        Path(folder, "debian/control").touch()
        return run("dpkg-shlibdeps", "-O", program, cwd=Path(folder)).strip().removeprefix("shlibs:Depends=")


def write_deb(program: Path, version: str, architecture: str, target: Path) -> None:
    debian = DEPLOY / "debian"
    files = {
        "etc/tenantry/broker.toml": copy(debian / "broker.toml"),
        "usr/bin/tenantry": copy(program, 0o755),
        "usr/lib/sysusers.d/tenantry.conf": copy(debian / "sysusers.conf"),
        "usr/share/tenantry/alerts.yml": copy(DEPLOY / "prometheus/alerts.yml"),
        "usr/share/tenantry/dashboard.json": copy(DEPLOY / "grafana/dashboard.json"),
        **{f"usr/lib/systemd/system/{unit.name}": copy(unit) for unit in (DEPLOY / "systemd").iterdir()},
        **{name: text(run(program, "completions", shell)) for shell, name in COMPLETIONS.items()},
    }
    contents = sorted((name, entry.content or b"") for name, entry in files.items())
    control = Template((debian / "control").read_text()).substitute(
        # Debian sorts a tilde before the release that it leads up to.
        version=version.replace("-", "~"),
        architecture=architecture,
        size=sum(len(content) // 1024 + 1 for _, content in contents),
        libraries=library_dependencies(program),
    )
    files |= {
        STATE: Entry(mode=0o755),
        "DEBIAN/control": text(control),
        "DEBIAN/conffiles": text("".join(f"/{name}\n" for name, _ in contents if name.startswith("etc/"))),
        "DEBIAN/md5sums": text("".join(f"{hashlib.md5(it).hexdigest()}  {name}\n" for name, it in contents)),
        **{f"DEBIAN/{script}": copy(debian / script, 0o755) for script in ("postinst", "prerm", "postrm")},
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, entry in with_parents(files):
            path = Path(folder, name)
            if entry.content is None:
                path.mkdir()
            else:
                path.write_bytes(entry.content)
            path.chmod(entry.mode)
        run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", folder, target)


def image_files(program: Path) -> dict[str, Entry]:
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", program))
    # Not /etc/ssl/certs, which also holds whatever this machine's owner trusts.
    roots = sorted(Path("/usr/share/ca-certificates/mozilla").glob("*.crt"))
    if not roots:
        raise SystemExit("the image needs Mozilla's roots; install ca-certificates")
    return {
        "etc/group": text(f"root:x:0:\ntenantry:x:{USER}:\n"),
        "etc/nsswitch.conf": text("hosts: files dns\n"),
        "etc/os-release": copy(Path("/etc/os-release")),
        "etc/passwd": text(f"root:x:0:0::/:/nonexistent\ntenantry:x:{USER}:{USER}::/{STATE}:/nonexistent\n"),
        "etc/ssl/certs/ca-certificates.crt": text("".join(root.read_text().strip() + "\n" for root in roots)),
        "tmp": Entry(mode=0o1777),
        "usr/bin/tenantry": copy(program, 0o755),
        STATE: Entry(mode=0o700, owner=USER),
        **{library.lstrip("/"): copy(Path(library), 0o755) for library in libraries},
        **{f"usr/share/doc/{it}/copyright": copy(Path("/usr/share/doc", it, "copyright")) for it in BORROWED},
        # Where vulnerability scanners look for the packages of an image that has no dpkg.
        **{f"var/lib/dpkg/status.d/{it}": text(package_status(it)) for it in BORROWED},
    }


def package_status(package: str) -> str:
    fields = "".join(f"{it}: ${{{it}}}\n" for it in ("Package", "Status", "Architecture", "Version"))
    return run("dpkg-query", "--show", f"--showformat={fields}Source: ${{source:Package}}\n\n", package)


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def write_image(program: Path, version: str, architecture: str, target: Path) -> None:
    layout = {"oci-layout": text(json.dumps({"imageLayoutVersion": "1.0.0"}))}

    def blob(kind: str, content: bytes) -> dict[str, object]:
        layout["blobs/" + digest(content).replace(":", "/")] = Entry(content)
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(content), "size": len(content)}

    layer, platform = tar(image_files(program)), {"architecture": architecture, "os": "linux"}
    config = {
        **platform,
        "config": {
            "User": f"{USER}:{USER}",
            "Env": ["PATH=/usr/bin"],
            "Entrypoint": ["/usr/bin/tenantry"],
            "Cmd": ["--help"],
            "WorkingDir": f"/{STATE}",
            "Labels": {"org.opencontainers.image.title": "tenantry", "org.opencontainers.image.version": version},
        },
        "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, compresslevel=6, mtime=0))],
    }
    names = {"org.opencontainers.image.ref.name": f"tenantry:{version}"}
    listed = {**blob("manifest.v1+json", json.dumps(manifest).encode()), "platform": platform, "annotations": names}
    index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": [listed]}
    target.write_bytes(tar({**layout, "index.json": text(json.dumps(index))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("folder", type=Path, help="where the two files go")
    arguments = parser.parse_args()
    program = arguments.program.resolve()
    version, architecture = run(program, "--version").split()[1], run("dpkg", "--print-architecture").strip()
    name = f"tenantry_{version}_{architecture}"
    write_deb(program, version, architecture, arguments.folder / f"{name}.deb")
    write_image(program, version, architecture, arguments.folder / f"{name}.oci.tar")


if __name__ == "__main__":
    main()
