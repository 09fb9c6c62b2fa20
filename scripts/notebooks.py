"""Clean the notebooks and export the package. With --check, only say what would change.

The export goes into an empty folder, because nbdev leaves a deleted notebook's module behind.
Files that an installed package hands out are copied into parallel_teams/bundled.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nbdev.clean import clean_nb

ROOT = Path(__file__).parent.parent
HIDDEN = shutil.ignore_patterns(".*", "__pycache__")
BUNDLED = "parallel_teams/bundled"


def sources(root: Path) -> dict[Path, bytes]:
    patterns = ("nbs/**/*.ipynb", "parallel_teams/**/*.py", f"{BUNDLED}/**/*.*")
    files = [file for pattern in patterns for file in root.glob(pattern)]
    return {
        file.relative_to(root): file.read_bytes()
        for file in files
        if not {".ipynb_checkpoints", "__pycache__"} & set(file.parts)
    }


def clean(path: Path) -> None:
    notebook = json.loads(path.read_bytes())
    for cell in notebook["cells"]:
        if "outputs" in cell:
            cell["outputs"] = []
    clean_nb(notebook, allowed_cell_metadata_keys=["tags"])
    text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def rebuilt(root: Path) -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copy(root / "pyproject.toml", copy)
        shutil.copytree(root / "nbs", copy / "nbs")
        for path in sources(copy):
            clean(copy / path)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy, check=True)
        bundled = shutil.copytree(copy / "nbs/experiments", copy / BUNDLED, ignore=HIDDEN)
        for name in ("demo", "example_task", "skills", "study"):
            shutil.copytree(root / "data" / name, bundled / name, ignore=HIDDEN)
        for name in ("lab", "tutorial", "findings"):
            shutil.copy(copy / f"nbs/{name}.ipynb", bundled)
        shutil.copy(root / "settings.ini", bundled)
        return sources(copy)


def main(check: bool) -> None:
    old, new = sources(ROOT), rebuilt(ROOT)
    changed = sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    if check and changed:
        sys.exit(f"Not clean or not exported: {', '.join(map(str, changed))}. Run `make export`.")
    for path in changed:
        if path in new:
            (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / path).write_bytes(new[path])
        else:
            (ROOT / path).unlink()


if __name__ == "__main__":
    main(check="--check" in sys.argv)
