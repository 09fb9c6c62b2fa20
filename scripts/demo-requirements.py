"""Print what the demo needs: the dependencies, without those for notebooks and the lab."""

import re
import tomllib
from pathlib import Path

UNUSED = {"ipywidgets", "jupyterlab", "papermill", "vl-convert-python"}

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for line in project["dependencies"] + project["optional-dependencies"]["local"]:
    if re.split(r"[^\w-]", line)[0] not in UNUSED:
        print(line)
