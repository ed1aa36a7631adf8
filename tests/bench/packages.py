"""Publishes 200 npm packages under `www/npm`, and writes the project `app`, whose lock file names them all.

A package has 20 files of about 5 KB, which compress about as well as source code does.
"""

import base64
import hashlib
import io
import json
import pathlib
import random
import string
import tarfile

REGISTRY = "https://registry.origin.test:9443/npm"
chance = random.Random(1)
WORDS = ["".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(400)]


def pack(name: str) -> bytes:
    files = {f"lib/{index}.js": "// " + " ".join(chance.choices(WORDS, k=625)) for index in range(20)}
    files["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def publish(name: str) -> dict[str, str]:
    """Returns the package's entry in a lock file."""
    packed = pack(name)
    pathlib.Path(f"www/npm/{name}.tgz").write_bytes(packed)
    digest = base64.b64encode(hashlib.sha512(packed).digest()).decode()
    return {"version": "1.0.0", "resolved": f"{REGISTRY}/{name}.tgz", "integrity": f"sha512-{digest}"}


for folder in ["www/npm", "app"]:
    pathlib.Path(folder).mkdir()
names = [f"package-{index}" for index in range(200)]
project = {"name": "app", "dependencies": dict.fromkeys(names, "1.0.0")}
packages = {"": project} | {f"node_modules/{name}": publish(name) for name in names}
pathlib.Path("app/package.json").write_text(json.dumps(project))
pathlib.Path("app/package-lock.json").write_text(json.dumps({"lockfileVersion": 3, "packages": packages}))
pathlib.Path("app/.npmrc").write_text(f"registry={REGISTRY}/\naudit=false\nfund=false\nupdate-notifier=false\n")
