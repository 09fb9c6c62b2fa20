"""The only tests with a real language model."""

import asyncio
import json
import re
import subprocess

import pytest
from helpers import ROOT, processes_with

import parallel_teams as pt
from parallel_teams.clock import Caller
from parallel_teams.models.connect import connect
from parallel_teams.models.local import find_weights
from parallel_teams.resources import Resources
from parallel_teams.settings import Profile

pytestmark = pytest.mark.local_model
REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_the_converted_model_makes_sense_when_served_from_its_file():
    profile = Profile(
        model=f"local/{find_weights(REPO)}", temperature=0, max_tokens=30, context=512
    )
    question = "My dog is called Biscuit and my cat is called Pepper. What is my cat called?"

    async def ask():
        async with connect(profile, Resources()) as model:
            assert model.profile.api_base.startswith("http://127.0.0.1:")
            assert model.profile.tool_calls == "json"
            return await model.ask([{"role": "user", "content": question}], {}, 0, Caller())

    assert "Pepper" in asyncio.run(ask()).message["content"]


def test_make_demo_gets_valid_submissions():
    output = subprocess.check_output(["make", "demo"], cwd=ROOT, text=True)
    print(output)
    run = pt.load(re.search(r"Run: +(.*) \(finished\)", output)[1])
    assert run.teams.select("team_size", "model").rows() == [(3, f"local/{REPO}")] * 2
    assert len(run.submissions.filter(status="valid")) >= 3
    assert len(json.loads((run.best.path / "answer.json").read_text())) == 11
    assert f"from {len(run.submissions)} submissions by search agents" in output
    assert "only proves the plumbing" in output
    assert not processes_with(str(run.path))
