"""Fetches the agents that the built-in profiles name, and lays them out as a registry for a web server.

The testbed has no route out, so this runs before it. Its argument is the folder to fill.
"""

import json
import pathlib
import subprocess
import sys
import tarfile
import tomllib

ADDRESS = "https://packages.origin.test/files/npm"
folder = pathlib.Path(sys.argv[1])
(folder / "tarballs").mkdir(parents=True, exist_ok=True)


def npm(*arguments):
    return subprocess.run(["npm", *arguments], cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


profiles = pathlib.Path(__file__).parents[2].glob("server/src/catalog/run_settings/defaults/*.toml")
agents = filter(None, (tomllib.loads(profile.read_text()).get("package") for profile in profiles))
(folder / "package.json").write_text("{}")
npm("install", "--package-lock-only", "--no-audit", *agents)

documents = {}
for place, package in json.loads((folder / "package-lock.json").read_text())["packages"].items():
    fits = "linux" in package.get("os", ["linux"]) and "x64" in package.get("cpu", ["x64"])
    if not place or not fits or "musl" in place:
        continue
    name, version = package.get("name", place.split("node_modules/")[-1]), package["version"]
    tarball = f"tarballs/{name.lstrip('@').replace('/', '-')}-{version}.tgz"
    if not (folder / tarball).exists():
        npm("pack", "--silent", "--pack-destination", "tarballs", f"{name}@{version}")
    with tarfile.open(folder / tarball) as archive:
        member = next(it for it in archive if it.name.count("/") == 1 and it.name.endswith("/package.json"))
        manifest = json.load(archive.extractfile(member)) | {"dist": {"tarball": f"{ADDRESS}/{tarball}"}}
    document = documents.setdefault(name, {"name": name, "dist-tags": {"latest": version}, "versions": {}})
    document["versions"][version] = manifest

for name, document in documents.items():
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(document))
