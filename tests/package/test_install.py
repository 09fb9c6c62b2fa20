"""The package, installed as a user would, runs with no checkout in sight."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, call

pytestmark = pytest.mark.install

SCRIPT = """
import os, sys, parallel_teams as pt
assert pt.__file__.startswith(sys.prefix)
run = pt.run("groundwater", model="hosted_vllm/scripted", api_base=sys.argv[1], max_steps=1)
print(run.transcript(0, 0)[-1]["content"])
"""
EVERY_DEPENDENCY = """
import importlib, importlib.metadata as metadata, os, sys
assert os.getuid()
for module, packages in metadata.packages_distributions().items():
    names = {name.lower().replace("_", "-") for name in packages}
    if module.isidentifier() and names & {*sys.argv}:
        importlib.import_module(module)
"""
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}


def newest_python(folder):
    if shutil.which("micromamba"):
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder, *channel]
        subprocess.run([*create, "python"], check=True)
        return folder / "bin/python"
    names = (f"python3.{minor}" for minor in range(30, 10, -1))
    return next(filter(None, map(shutil.which, names)), sys.executable)


def test_the_wheel_works_for_a_user_who_is_not_root_on_the_newest_python(server, tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, "clone"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone"], check=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        subprocess.run([newest_python(folder / "python"), "-m", "venv", folder / "env"], check=True)
        install = [folder / "env/bin/pip", "install", "-q", "--no-compile"]
        subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
        (home := folder / "home").mkdir()
        home.chmod(0o777)
        variables = {"HOME": str(home), "PATH": f"{folder}/env/bin:{os.environ['PATH']}"}
        variables |= {name: os.environ[name] for name in os.environ if name.startswith("PIP_")}
        variables |= {"LITELLM_OFFLINE_MODE": "true", "PYTHONPYCACHEPREFIX": f"{home}/.pycache"}

        def as_user(*command):
            return subprocess.check_output(command, cwd=home, env=variables, text=True, **NOBODY)

        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        as_user("python", "-c", EVERY_DEPENDENCY, *(re.match(r"[\w-]+", d)[0] for d in declared))
        assert "ok  sandbox landlock" in as_user("parallel-teams", "doctor")
        as_user("parallel-teams", "init")
        shape = ["-r", "harness", "search", "-p", "teams", "2", "-p", "max_steps", "10"]
        as_user("papermill", "run.ipynb", "result.ipynb", "-r", "task", "example_task", *shape)
        assert "image/svg+xml" in (home / "result.ipynb").read_text()

        look = "python -c 'import scipy; print(6 * 7)'; find / -name groundwater.py"
        look += f"; ls {folder}/env"
        server.play(call("bash", command=f"({look}) 2>/dev/null"))
        for sandbox in ("landlock", "auto"):
            (home / "settings.ini").write_text(f"[run]\nsandbox = {sandbox}\n")
            said = as_user("python", "-c", SCRIPT, server.settings["api_base"])
            assert said.startswith("42\n[exit code 2]")
            if sandbox == "landlock":  # the next run is of a copy that comes from git
                from_git = ["--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}"]
                subprocess.run([*install, *from_git], check=True)
