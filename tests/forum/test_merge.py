"""Posts carry submissions, which a reader can compare and merge."""

import json
import random

import pytest
from helpers import count_task
from repos import SOLVER, make_repo, rehearse, solver_task

import parallel_teams as pt
from parallel_teams.protocols import forum, verified
from parallel_teams.team.changes import diff, three_way
from parallel_teams.team.prompts import Prompts
from parallel_teams.team.toolbox import toolbox
from parallel_teams.util.files import File

LINES = "".join(f"{letter}\n" for letter in "abcdefg")


def capitals(submission):
    return sum(letter.isupper() for letter in (submission.path / "src/text").read_text())


TEXT = pt.Task(instruction="Shout.", verify=capitals, submit="src", workspace={"src/text": LINES})


async def share(actor, command):
    await actor("bash", command=command)
    await actor("submit")
    return json.loads(await actor("post", title="Look", body=""))["id"]


async def text_of(actor, path="src/text"):
    return (await actor("bash", command=f"tr -d '\\r\\n' < {path}")).partition("\n")[0]


def test_a_second_merge_brings_only_what_is_new():
    async def script(first, second):
        await second("bash", command="sed -i s/g/G/ src/text")
        await second("merge", id=await share(first, "sed -i s/a/A/ src/text"))
        await second("submit")
        again = await share(first, "sed -i s/A/AA/ src/text")
        assert "Conflicts" not in await second("merge", id=again)
        assert await text_of(second) == "AAbcdefG"
        assert "no change that you lack" in await second("merge", id=again)

        await second("edit", path="src/text", old="AA\nb\nc\nd\ne\nf\nG\n", new=LINES)
        await second("merge", id=again)
        assert await text_of(second) == "AAbcdefg"

    rehearse(TEXT, script, forum.PROTOCOL, 2)


def test_conflicts_are_marked_and_every_version_is_kept():
    async def script(first, second):
        await second("bash", command="sed -i s/a/mine/ src/text; printf '\\0m' > src/blob")
        id = await share(first, "sed -i s/a/A/ src/text; printf '\\0t' > src/blob; echo > src/new")
        told = await second("merge", id=id)
        assert all(part in told for part in ("cleanly: src/new", "in src/text", "your src/blob"))
        assert await text_of(second) == "<<<<<<< oursmine=======A>>>>>>> theirsbcdefg"
        assert await text_of(second, "forum/before-merging-1-at-step-0/src/text") == "minebcdefg"
        blobs = await second("bash", command="cat src/blob forum/*/src/blob | tr -d '\\0'")
        assert blobs.startswith("mt")

    rehearse(TEXT, script, forum.PROTOCOL, 2)


def test_a_merge_never_drops_a_line_that_one_side_wrote():
    rng = random.Random(0)

    def edited(base, who):
        files = {}
        for path in "pqr":
            lines = base[path].content.splitlines(True) if path in base else []
            if rng.random() < 0.5:
                lines.insert(rng.randint(0, len(lines)), f"{who} {path}\n".encode())
            if lines and rng.random() < 0.8:
                files[path] = File(b"".join(lines))
        return files

    def written(*sides):
        contents = (file.content for side in sides for file in side.values())
        return {line for content in contents for line in content.splitlines() if b" " in line}

    for _ in range(40):
        base = dict.fromkeys("pq", File(LINES.encode()))
        ours, theirs = edited(base, "ours"), edited(base, "theirs")
        merged = three_way(base, ours, theirs)
        assert written(ours, theirs) <= written(merged.files, merged.unmerged)


def test_a_submitted_revert_stays_and_a_file_cannot_take_a_folders_place():
    async def script(first, second):
        await second("merge", id=await share(first, "sed -i s/a/A/ src/text"))
        await second("bash", command="sed -i s/A/a/ src/text; mkdir src/m; echo > src/m/x")
        await second("submit")
        told = await second("merge", id=await share(first, "sed -i s/g/G/ src/text; echo > src/m"))
        assert "You keep your src/m." in told
        assert await text_of(second) == "abcdefG"

    rehearse(TEXT, script, forum.PROTOCOL, 2)


def test_a_diff_names_the_definition_and_takes_a_long_column_of_numbers():
    code = b"class A:\n    def f(self):\n" + b"        x = 1\n" * 5 + b"        return x\n"
    assert "@@ def f(self):" in diff({"a": File(code)}, {"a": File(code[:-2] + b"y\n")})
    rng = random.Random(0)
    before = [b"%d\n" % rng.randrange(128) for _ in range(40_000)]
    after = [line if n % 10 else b"7\n" for n, line in enumerate(before)]
    assert diff(*({"a": File(b"".join(each))} for each in (before, after))).endswith("more lines]")


def test_a_post_carries_the_best_of_its_time_and_nothing_if_there_was_none():
    async def script(first, second):
        await first("post", title="Early", body="Soon.")
        for answer in ("20", "3"):
            await first("submit", answer=answer)
        await first("post", title="Twenty", body="")
        await first("submit", answer="30")
        assert (await second("read_post", id=1)).endswith("Soon.")
        assert "carries no submission" in await second("merge", id=1)
        assert "no post 3" in await second("merge", id=3)
        assert (await second("read_post", id=2)).endswith("+20")

    rehearse(None, script, forum.PROTOCOL, 2)


@pytest.mark.slow
def test_a_repositorys_merge_keeps_line_ends_deletions_and_scratch_files():
    files = SOLVER | {".gitattributes": "*.txt text eol=crlf\n", "src/solver/a.txt": LINES}

    async def script(first, second):
        await second("bash", command="sed -i s/g/G/ src/solver/a.txt; echo 1 > src/mine.py")
        change = "sed -i s/a/A/ src/solver/a.txt; rm src/solver/old.py"
        id = await share(first, f"{change}; sed -i s/10/9/ src/solver/__init__.py")
        assert "-COST = 10\n+COST = 9" in await second("read_post", id=id)
        assert "Conflicts" not in await second("merge", id=id)
        assert await text_of(second, "src/solver/a.txt") == "AbcdefG"
        look = "grep -c $'\\r' src/solver/a.txt; ls src/mine.py; test -e src/solver/old.py"
        assert await second("bash", command=look) == "7\nsrc/mine.py\n[exit code 1]"
        assert '"score": 9.0' in await second("submit")

    rehearse(solver_task(make_repo(files)), script, forum.PROTOCOL, 2)


def test_verified_merges_only_findings_and_names_a_better_one_and_frees_a_slot():
    async def script(first, second, third):
        for actor, letters in ((first, "a"), (second, "c\\|e")):
            await actor("bash", command=f"sed -i 's/{letters}/\\U&/' src/text")
            await actor("submit")
            await actor("publish", title="Capitals", body="")
        await first("report_failure", title="Digits", body="")
        assert "Post 2 is a better finding" in await third("adopt", id=1, difference="None.")
        assert "not a finding" in await third("merge", id=3)
        await third("merge", id=2)
        assert await text_of(third) == "AbCdEfg"

        await first("claim_slot", name="Vowels", approach="all of them")
        assert "no slot of that name" in await second("release_slot", name="vowels")
        await first("release_slot", name="vowels")
        assert "claimed" in await second("claim_slot", name="vowels", approach="anew")
        assert json.loads(await third("list_slots"))["holder"] == 1

    rehearse(TEXT, script, verified.PROTOCOL, 3)


def test_a_tool_is_offered_only_where_it_can_work():
    def offered(task):
        return {each.name: each for each in toolbox(task, forum.PROTOCOL, Prompts())}

    assert "merge" not in offered(count_task(feedback="final"))
    assert [*offered(count_task())["submit"].parameters["properties"]] == ["answer", "note"]
    for task in (TEXT, count_task(submit="."), solver_task(make_repo())):
        submit = offered(task)["submit"]
        assert [*submit.parameters["properties"]] == ["note"]
        assert "answer" not in submit.description


def test_feedback_of_several_lines_is_plain_text():
    def verify(submission):
        raise pt.Invalid('FAILED test_a\n    assert f("x") == 1')

    async def script(actor):
        line, *below = (await actor("submit", answer="1")).split("\n")
        assert json.loads(line) == {"status": "invalid", "score": None, "best": None}
        assert below == ["FAILED test_a", '    assert f("x") == 1']

    rehearse(count_task(verify=verify), script)
