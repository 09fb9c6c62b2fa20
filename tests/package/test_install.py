"""The package, installed as a user would, runs with no checkout in sight."""

import subprocess
import sys

import pytest
from helpers import ROOT, call

pytestmark = pytest.mark.install

SCRIPT = """
import sys, parallel_teams as pt
assert pt.__file__.startswith(sys.prefix)
assert pt.run("groundwater", harness="search", teams=2, team_size=2, max_steps=20).best
from parallel_teams.starter import copy_starter
assert {"sweep.ipynb", "report.ipynb"} <= {path.name for path in copy_starter()}
run = pt.run("groundwater", model="hosted_vllm/scripted", api_base=sys.argv[1], max_steps=1)
print(run.transcript(0, 0)[-1]["content"])
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_groundwater_outside_the_checkout(source, server, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, "clone"], check=True)
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone"], check=True
        )
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "-q", "--no-compile", target], check=True)

    look = f"python -c 'import scipy; print(6 * 7)'; find / -name groundwater.py; ls {tmp_path}/env"
    server.play(call("bash", command=f"({look}) 2>/dev/null"))
    command = ["env/bin/python", "-c", SCRIPT, server.settings["api_base"]]
    assert subprocess.check_output(command, text=True).startswith("42\n[exit code 2]")
