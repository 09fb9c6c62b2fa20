"""Every message can be put in the words of the lab and of the command line."""

import ast
import re

from helpers import ROOT

from parallel_teams.settings.file import RUN_KEYS
from parallel_teams.util.messages import Setting
from parallel_teams.util.wording import in_controls
from parallel_teams.widgets import controls, fields, source

PACKAGE = ROOT / "parallel_teams"
NAMES = {*RUN_KEYS, *fields.LABELS, *controls.LABELS, *source.LABELS}
ANY_NAME = "|".join(filter(str.isidentifier, NAMES))
SNAKE_CASE = "|".join(name for name in NAMES if "_" in name and name.isidentifier())
IN_PYTHON = re.compile(
    rf"`(?:{ANY_NAME})`|(?<![\w.-])(?:(?:{ANY_NAME})=|(?:{SNAKE_CASE})\b)"
    r"|\b(?:pt|run)\.(?!log|json)\w+"
)
# Programs, prompts, and what only a caller from Python or a shell can meet.
NOT_FOR_THE_LAB = re.compile(
    r"_modidx|bundled/|tasks/|cli/|protocols/|repo/_hooks|adapters/_lean_checker_source"
    r"|launch/retry|runs/handle|team/prompts"
    r"|analysis/(games|labels|other_frames|plots|replay|report_launch)"
)
ALLOWED = {
    "adapters/_kernelbench_verifier.py": {"`timeout`"},  # an option of the task
    "analysis/pools.py": {"price="},  # of pt.with_cost
    "analysis/table_columns.py": {"`direction`"},  # a column
    "analysis/teamwork.py": {"run.teams"},  # the lab offers only teams that exist
    "models/faults.py": {"max_tokens"},  # in a provider's reply
    "repo/setup.py": {"`setup`", "`build`"},  # the titles of steps, by which set-ups are cached
    "runs/brackets.py": {"run.teams"},  # for a frame that has lost columns
    "settings/arms.py": {"team_size"},  # a key in the JSON of arms
    "task.py": {"best_possible"},  # these four are for the author of a task
    "verifier/bad_numbers.py": {"best_possible", "pt.Invalid"},
    "verifier/check.py": {"pt.Invalid"},
    "verifier/load.py": {"pt.Task"},
}


def nodes():
    for file in sorted(PACKAGE.rglob("*.py")):
        name = str(file.relative_to(PACKAGE))
        if not NOT_FOR_THE_LAB.match(name):
            yield name, list(ast.walk(ast.parse(file.read_text())))


MODULES = dict(nodes())


def calls(module, *functions):
    for node in module:
        if isinstance(node, ast.Call):
            called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if called in functions:
                yield node


def sentences(module):
    """The strings with several words, but not docstrings, SQL or a `Command`'s Python."""
    skipped = {node.value for node in module if isinstance(node, ast.Expr)}
    skipped |= {node for call in calls(module, "Command") for node in ast.walk(call)}
    for node in module:
        text = node.value if isinstance(node, ast.Constant) and node not in skipped else None
        if isinstance(text, str) and " " in text and not re.search("SELECT|CREATE", text):
            yield text


def test_no_message_names_a_setting_or_a_call_in_plain_text():
    found = {
        name: {each for text in sentences(module) for each in IN_PYTHON.findall(text)}
        for name, module in MODULES.items()
    }
    assert {name: each for name, each in found.items() if each} == ALLOWED


def test_only_one_function_marks_a_warning():
    marking = {
        name
        for name, module in MODULES.items()
        if any(calls(module, "warning")) or any(s.startswith("Warning:") for s in sentences(module))
    }
    assert marking == {"util/log.py"}


def test_watch_has_a_place_for_every_setting_of_a_run():
    for name in RUN_KEYS - {"arms"}:
        assert "“" in in_controls(Setting(name), controls.LABELS), name
