"""images.py HOME: builds the tests' images into HOME/images, in the layout of `docker save`, without Docker.

They stand in for the Dockerfile's `slim` and `worker-cpu` targets. Each holds this interpreter, the
checkout's code, and just the packages that pyproject.toml declares for it: an undeclared import fails.
"""

import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
LIB = f"usr/local/lib/python{sysconfig.get_python_version()}"
SITE = f"{LIB}/site-packages"
ENVIRONMENT = ["PATH=/usr/local/bin:/bin", "LD_LIBRARY_PATH=/usr/local/lib", "PYTHONHOME=/usr/local"]
ENVIRONMENT.append("OMP_NUM_THREADS=1")  # the pods share a few cores, on which torch's threads would spin
# Large, and not used at run time.
UNUSED = re.compile(
    r"torch/(test/|include/|bin/(?!torch_shm_manager))|triton/backends/\w+/(bin|lib|include)/|.*\.a$"
    r"|mooncake/(transfer_engine_bench|mooncake_client|mooncake_master)$"
)

# A layer maps each path in the image to a file to copy, a file's bytes, a link's target, or None for a
# folder that anyone may write to.
Layer = dict[str, Path | bytes | str | None]


def needed(extra: str) -> set[str]:
    """The installed packages that Tandem needs with `extra`, directly or not."""
    todo = [Requirement(text) for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]]
    seen = set()
    while todo:
        requirement = todo.pop()
        package = distribution(requirement.name)
        for wanted in {"", *requirement.extras}:
            if (package.name, wanted) not in seen:
                seen.add((package.name, wanted))
                further = map(Requirement, package.requires or [])
                todo += [
                    each for each in further if not each.marker or each.marker.evaluate({"extra": wanted})
                ]
    return {name for name, _ in seen}


def packages(names: set[str]) -> Layer:
    files = (file for name in sorted(names) for file in distribution(name).files)
    inside = (file for file in files if file.parts[0] != ".." and not UNUSED.match(str(file)))
    return {f"{SITE}/{file}": Path(file.locate()) for file in inside if file.locate().is_file()}


def tree(source: Path, target: str, without: tuple[str, ...] = ()) -> Layer:
    tops = [top for top in sorted(source.iterdir()) if not top.name.startswith(without)]
    files = (file for top in tops for file in (top, *sorted(top.rglob("*"))) if file.is_file())
    return {f"{target}/{file.relative_to(source)}": file for file in files if ".opt-" not in file.name}


def with_libraries(layer: Layer) -> Layer:
    """`layer`, and the system's shared libraries that its binaries load."""
    binaries = [file for path, file in layer.items() if re.search(r"\.so(\.\d+)*$|bin/python$", path)]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    found = sorted(set(re.findall(r"\s(/(?:usr/)?lib\S+) \(0x", listing)))
    return layer | {library[1:]: Path(library) for library in found if "-packages/" not in library}


def system(busybox: Path) -> Layer:
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    unwanted = ("site-packages", "test", "idlelib", "config-3")
    return (
        {f"bin/{applet}": "busybox" for applet in applets}
        | tree(Path(sysconfig.get_path("stdlib")), LIB, unwanted)
        | {f"usr/local/lib/{file.name}": file for file in Path(sys.base_prefix).glob("lib/libpython3*.so.*")}
        | {
            "bin/busybox": busybox,
            "usr/local/bin/python": Path(sys.executable),
            "etc/passwd": b"root:x:0:0::/:/bin/sh\ntandem:x:65532:65532::/tmp:/bin/sh\n",
            "tmp": None,
            "opt/tandem/kernels": None,
            # Debian's interpreter looks for packages under another name.
            f"{LIB}/dist-packages": "site-packages",
        }
    )


def tandem() -> Layer:
    info = f"{SITE}/tandem_serve-{PROJECT['version']}.dist-info"
    commands = [f"{name} = {module}" for name, module in PROJECT["entry-points"]["tandem.commands"].items()]
    layer: Layer = {
        f"{info}/METADATA": f"Name: {PROJECT['name']}\nVersion: {PROJECT['version']}\n".encode(),
        f"{info}/entry_points.txt": "\n".join(["[tandem.commands]", *commands]).encode(),
        "usr/local/bin/tandem": b'#!/bin/sh\nexec python -m tandem "$@"\n',
    }
    for package in ("engine/tandem", "kernels/tandem_kernels", "operator/tandem_operator"):
        layer |= tree(CHECKOUT / package, f"{SITE}/{Path(package).name}")
    return layer


def write_layer(layer: Layer, folder: Path) -> Path:
    """The layer's archive, named `<key of its inputs>-<digest>.tar`, which later runs use again."""
    inputs = [
        (path, item.stat().st_mtime if isinstance(item, Path) else item) for path, item in layer.items()
    ]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if earlier := next(folder.glob(f"{key}-*.tar"), None):
        return earlier
    draft = folder / "draft"
    with tarfile.open(draft, "w", format=tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
        for path, item in layer.items():
            entry = tarfile.TarInfo(path)
            entry.mode = 0o755
            if isinstance(item, Path):
                # Python trusts a .pyc only if its source has kept its time.
                entry.size, entry.mtime = item.stat().st_size, int(item.stat().st_mtime)
                with item.open("rb") as content:
                    archive.addfile(entry, content)
            elif isinstance(item, bytes):
                entry.size = len(item)
                archive.addfile(entry, io.BytesIO(item))
            elif isinstance(item, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, item
                archive.addfile(entry)
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
                archive.addfile(entry)
    with draft.open("rb") as content:
        return draft.rename(folder / f"{key}-{hashlib.file_digest(content, 'sha256').hexdigest()}.tar")


def write_image(name: str, entrypoint: list[str], layers: list[Path], folder: Path) -> dict:
    """Writes the image's configuration, and returns its entry in the manifest."""
    digests = [f"sha256:{layer.stem.partition('-')[2]}" for layer in layers]
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": digests},
        "config": {"Entrypoint": entrypoint, "Env": ENVIRONMENT},
    }
    file = folder / f"{name.partition(':')[0]}.json"
    file.write_text(json.dumps(config))
    return {
        "Config": file.name,
        "RepoTags": [f"localhost/{name}"],
        "Layers": [layer.name for layer in layers],
    }


def main(home: Path) -> None:
    folder = home / "images"
    folder.mkdir(exist_ok=True)
    slim = needed("operator")
    base = write_layer(with_libraries(system(home / "deb/bin/busybox") | packages(slim)), folder)
    engine = write_layer(with_libraries(packages(needed("cpu") - slim)), folder)
    code = write_layer(tandem(), folder)
    pause = write_layer({"pause": home / "deb/usr/bin/catatonit"}, folder)
    prometheus = write_layer({"bin/prometheus": home / "conda/bin/prometheus"}, folder)
    for stale in set(folder.glob("*.tar")) - {base, engine, code, pause, prometheus}:
        stale.unlink()
    manifest = [
        write_image("pause:1", ["/pause", "-P"], [pause], folder),
        write_image("prometheus:e2e", ["/bin/prometheus"], [prometheus], folder),
        write_image("tandem:e2e", ["tandem"], [base, code], folder),
        write_image("tandem-worker:e2e", ["tandem"], [base, engine, code], folder),
    ]
    (folder / "manifest.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
