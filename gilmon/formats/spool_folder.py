"""The folder in which a recording lives until it becomes a trace, and after a kill."""

import contextlib
import json
import os
import platform
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gilmon.formats.paths import writing

_NAME = re.compile(r"(.+)\.spool-[\w-]+")
_MANIFEST = "manifest"


@dataclass(frozen=True)
class SpoolFolder:
    path: Path

    @classmethod
    def create(cls, target: Path) -> "SpoolFolder":
        """Beside the trace, where it outlives the machine's /tmp, and private to the user."""
        with writing(target):
            folder = cls(Path(tempfile.mkdtemp(prefix=f"{target.name}.spool-", dir=target.parent)))
            try:
                folder.update(target=target.name, host=platform.node(), pid=os.getpid())
            except OSError:
                folder.remove()
                raise
        return folder

    @classmethod
    def at(cls, path: Path) -> "SpoolFolder | None":
        return cls(path) if _NAME.fullmatch(path.name) and cls(path).main.is_file() else None

    @classmethod
    def all_in(cls, folder: Path, prefix: str = "") -> "list[SpoolFolder]":
        found = []
        for name in sorted(os.listdir(folder)):
            with contextlib.suppress(OSError):  # Another user's, or just finished.
                if name.startswith(prefix) and (spool := cls.at(folder / name)):
                    found.append(spool)
        return found

    @property
    def main(self) -> Path:
        return self.path / "main.gil"

    def child(self, pid: int) -> Path:
        return self.path / f"child-{pid}-{os.urandom(4).hex()}.gil"

    def children(self) -> list[Path]:
        return sorted(self.path.glob("child-*.gil"))

    def torch_traces(self) -> list[Path]:
        return sorted(self.path.glob("torch-*.json"))

    def next_torch_trace(self) -> Path:
        return self.path / f"torch-{len(self.torch_traces()):05}.json"

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        except (OSError, ValueError):
            return {}
        return manifest if isinstance(manifest, dict) else {}

    def update(self, **fields: object) -> None:
        draft = self.path / f"{_MANIFEST}.new"
        draft.write_text(json.dumps(self.manifest() | fields))
        draft.replace(self.path / _MANIFEST)

    @property
    def target(self) -> Path:
        """The trace that this was to become."""
        fallback = self.path.name.rpartition(".spool-")[0]
        return self.path.parent / Path(str(self.manifest().get("target", fallback))).name

    @property
    def modified_ns(self) -> int:
        return self.main.stat().st_mtime_ns

    def is_abandoned(self) -> bool:
        """Whether its process is known to have ended."""
        manifest = self.manifest()
        pid = manifest.get("pid")
        on_this_host = manifest.get("host") == platform.node() and isinstance(pid, int)
        return on_this_host and not os.path.exists(f"/proc/{pid}")

    def remove(self) -> None:
        # Renamed first, so that no child can start a file in it meanwhile.
        doomed = self.path.with_name(f".{self.path.name}.removing")
        with contextlib.suppress(OSError):
            self.path.rename(doomed)
        for path in (doomed, self.path):
            shutil.rmtree(path, ignore_errors=True)
