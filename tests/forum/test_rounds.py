"""Rounds, with a script for the workers and the advisor. No language model is involved."""

import itertools
import os
import random
import re
import signal
import threading
import time

import polars as pl
import pytest
from helpers import Fault, ScriptedServer, call, count_task, hill_task, results, search_here, until
from repos import SOLVER, make_repo, solver_task

import parallel_teams as pt
from parallel_teams.launch.resume import restart
from parallel_teams.util.errors import SetupError

DONE = call("done", notes="Go higher.")


def openings(server, agent=0):
    return [r.messages[1]["content"] for r in server.requests if (r.agent, r.step) == (agent, 1)]


def rising(server):
    """Each round submits a new best in its first step, and ends in its second."""
    numbers = itertools.count(1)

    def script(request):
        return call("submit", answer=str(next(numbers)), note="more") if request.step == 1 else DONE

    server.script = script


@pytest.mark.usefixtures("both_routes")
def test_a_round_starts_fresh_from_what_the_store_knows(server, task):
    rising(server)
    run = server.run(task, protocol="rounds", max_steps=6, price=(1e4, 0))
    first, second, third = openings(server)
    assert "Try idea 1." in first
    assert "Try idea 1." not in second
    for part in ("You are agent 0", "submission 2, which scores 2", "+2", "Go higher.", "idea 3"):
        assert part in third
    assert max(len(request.messages) for request in server.requests) == 4
    assert len({request.messages[0]["content"] for request in server.requests}) == 1
    assert '2, from 1, in answer.json: gain, 2 (+100%). "more"' in server.advice[2].last
    assert not any('"more"' in text for text in (first, second, third))
    assert [request.tools for request in server.advice] == [["assign"]] * 3
    assert run.teams.select("steps", "tokens", "cost", "unsettled_cost").row(0) == (6, 1080, 9, 0)


def test_each_advisor_sees_the_assignments_before_it_and_no_worker_sees_another(server, task):
    server.script = lambda request: until(lambda: len(server.advice) == 4) and DONE
    server.run(task, protocol="rounds", team_size=4, max_steps=1)
    assert [request.last.count("Try idea") for request in server.advice] == [0, 1, 2, 3]
    briefs = [re.findall(r"idea \d", request.text) for request in server.requests]
    assert sorted(briefs) == [[f"idea {n}"] for n in (1, 2, 3, 4)]


def test_a_seat_at_work_does_not_wait_for_the_advisor(server, task):
    worked = threading.Event()

    def advise(request):
        assert len(server.advice) == 1 or worked.wait(30)
        return call("assign", brief="Go.")

    def script(request):
        if request.step == 3:
            worked.set()
        return call("submit", answer="1")

    server.advise, server.script = advise, script
    run = server.run(task, protocol="rounds", team_size=2, max_steps=3)
    assert [request.step for request in server.requests] == [1, 2, 3, 1, 2, 3]
    assert run.status == "finished"


def test_a_round_that_runs_out_loses_nothing_and_can_be_gone_on_with(server, task):
    server.play(
        call("bash", command="echo kept > $TMPDIR/tool; echo 9x > answer.json"),
        *[call("bash", command="cat answer.json $TMPDIR/tool; rm $TMPDIR/tool")] * 2,
    )
    server.advise = lambda r: call("assign", brief="Mend it.", start=len(server.advice) - 1)
    run = server.run(task, protocol="rounds", round_steps=2, max_steps=3)
    assert "the round's last step" in server.requests[1].last
    assert "It ran out of steps." in server.advice[1].last
    assert 'broke. "left unsubmitted' in server.advice[1].last
    assert "submission 1, which got no score" in openings(server)[1]
    assert run.submissions["step"].to_list() == [2]


def test_the_temp_folder_outlasts_a_round(server, task):
    server.play([call("bash", command="echo x >> $TMPDIR/log; wc -l < $TMPDIR/log"), DONE])
    run = server.run(task, protocol="rounds", max_steps=2)
    results = [each["content"] for each in run.transcript(0, 0) if each["role"] == "tool"]
    assert [results[0][0], results[2][0]] == ["1", "2"]


@pytest.mark.parametrize(
    "bad",
    [
        "I would rather not.",
        call("assign", brief=" "),
        call("assign", brief="Go.", start=77),
        call("assign", brief="Go.", merge=2**70),
        call("bash", command="ls"),
        Fault(400, "The prompt is longer than the maximum model length of 4096"),
        Fault(400, "flagged by the content filter"),
        None,
    ],
    ids=str,
)
def test_an_unusable_reply_costs_one_retry_and_then_a_plain_brief(server, task, bad):
    server.advise = lambda r: bad if len(server.advice) <= 3 else call("assign", brief="Fine.")
    rising(server)
    run = server.run(task, protocol="rounds", max_steps=4)
    assert (run.status, run.best.score, len(server.advice)) == ("finished", 2, 4)
    first, second = openings(server)
    assert "Choose one promising change" in first
    assert "Fine." in second


@pytest.mark.parametrize("fault", [Fault(401, "Bad key"), Fault(429, "insufficient_quota")])
def test_an_advisors_refused_key_or_empty_account_stops_the_run(server, task, fault):
    server.advise = lambda request: fault
    run = server.run(task, protocol="rounds", max_steps=2)
    assert (run.status, server.requests) == ("failed", [])


def test_a_seat_stops_after_two_idle_rounds_and_not_after_failed_experiments(server, task):
    answers = iter(["5", "4", "3", "2"])

    def script(request):
        answer = next(answers, None)
        return [call("submit", answer=answer), DONE] if answer else DONE

    server.script = script
    run = server.run(task, protocol="rounds", max_steps=50)
    assert run.agents.select("steps", "stop_reason").row(0) == (6, "done")
    assert (run.status, len(server.advice)) == ("finished", 6)


def test_a_seat_that_uses_its_rounds_or_plays_a_game_is_not_idle(server, task):
    def move(agent):
        """Play."""

    server.play(call("bash", command="true"), DONE)
    assert server.run(task, protocol="rounds", round_steps=2, max_steps=6).agents["steps"][0] == 6
    server.play([call("move"), DONE])
    run = server.run(count_task(interactive=True, tools=[move]), protocol="rounds", max_steps=4)
    assert run.agents["steps"][0] == 4
    assert "submit" not in server.requests[-1].text.lower()


def test_a_round_that_ends_at_a_limit_is_scored(server, task):
    server.play([call("bash", command="echo 9 > answer.json"), DONE])
    assert server.run(task, protocol="rounds", max_agent_tokens=100).best.score == 9


def test_links_and_junk_do_not_reach_the_next_round(server):
    commands = iter(["echo > junk; ln -s a link; echo > forum", "ls . forum/*"])
    server.script = lambda request: [call("bash", command=next(commands)), call("submit"), DONE]
    task = count_task(verify=lambda submission: 1, submit=".", workspace={"a": "a"})
    run = server.run(task, protocol="rounds", max_steps=2)
    assert run.submissions["status"].to_list() == ["invalid", "valid"]
    listing = results(run)[-3].split()
    assert listing[:7] == [".:", "a", "forum", "forum/before-at-step-1:", "forum", "junk", "link"]


@pytest.mark.slow
def test_advice_that_a_cap_cut_off_is_used_and_counted_after_a_resume(server, task):
    given = {"protocol": "rounds", "max_steps": 1, "price": (0, 1e4), "max_tokens": 20}
    run = server.run(task, max_cost=0.7, **given)
    assert (len(server.advice), len(server.requests)) == (1, 0)
    run = pt.resume(run, max_cost=5, progress=False)
    assert len(server.advice) == 1
    assert run.teams.select("cost", "unsettled_cost").row(0) == (pytest.approx(0.4), 0)


def test_an_advisor_has_a_model_of_its_own_and_a_hint_reaches_everyone(server, task):
    def script(request):
        if len(server.requests) == 1:
            pt.Run("run").hint("Think big.")
        return [call("submit", answer=str(len(server.requests))), DONE]

    server.script = script
    with ScriptedServer() as other:
        advisor = other.settings | {"model": "hosted_vllm/wise", "price": (1e5, 0)}
        given = {"protocol": "rounds", "max_steps": 3, "price": (1e4, 0), "out": "run"}
        run = server.run(task, advisor=advisor, **given)
    assert (len(server.advice), len(other.advice), len(other.requests)) == (0, 3, 0)
    assert run.teams["cost"][0] == pytest.approx(33)
    assert run.teams["round_settings"][0] == "rounds of 12 steps advised by hosted_vllm/wise"
    assert all("Think big." in request.last for request in other.advice[1:])
    assert [text.count("Think big.") for text in openings(server)] == [0, 1, 1]
    assert "advisor={'model': 'hosted_vllm/wise'" in run.as_code()


def test_an_advisor_that_cannot_call_tools_answers_in_json(server, task):
    server.advise = lambda request: '{"tool": "assign", "args": {"brief": "In JSON."}}'
    server.probe = lambda request: '{"tool": "bash", "args": {"command": "true"}}'
    server.script = lambda request: '{"tool": "submit", "args": {"answer": "1"}}'
    server.run(task, protocol="rounds", max_steps=1, tool_calls="json")
    assert "In JSON." in openings(server)[0]


def test_a_compaction_inside_a_round_keeps_the_brief(server, task):
    full = Fault(400, "The prompt is longer than the maximum model length of 4096")
    server.script = lambda r: full if len(server.requests) == 3 else call("submit", answer="1")
    server.run(task, protocol="rounds", max_steps=3)
    assert all(part in server.requests[-1].text for part in ("Try idea 1.", "were dropped"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"round_steps": 5}, "round_steps applies only with protocol"),
        ({"advisor": "openai/x"}, "advisor` applies only with protocol"),
        ({"protocol": "rounds", "round_steps": 1}, "greater than or equal to 2"),
        ({"protocol": "rounds", "advisor": "openai/x"}, "uses no model"),
    ],
)
def test_settings_for_rounds_are_checked(given, message):
    with pytest.raises(SetupError, match=message):
        search_here(hill_task(), max_steps=1, **given)


def test_rounds_need_live_feedback(server):
    with pytest.raises(SetupError, match="needs scores during the run"):
        server.run(count_task(feedback="final"), protocol="rounds", max_steps=1)


def test_solo_agents_in_rounds_are_a_pool_of_their_own_and_the_advice_keeps_their_settings():
    arms = [{"teams": 3}, {"teams": 3, "protocol": "rounds"}]
    teams = search_here(hill_task(), arms=arms, round_steps=3, max_steps=8).teams
    teams = teams.with_columns(score=pl.col("team") * 1.0)
    advice = pt.recommend(teams, budget=2)
    assert sorted(advice.options["arm"]) == ["solo", "solo, rounds of 3 steps"]
    assert advice.arms[0]["protocol"] == "rounds"
    assert advice.arms.defaults["round_steps"] == 3


@pytest.mark.slow
def test_search_agents_play_rounds_alike_with_and_without_a_break():
    given = {"protocol": "rounds", "team_size": 3, "round_steps": 4}
    whole = search_here(hill_task(), max_steps=30, **given)
    resumed = pt.resume(
        search_here(hill_task(), max_steps=10, **given), max_steps=30, progress=False
    )
    assert resumed.submissions["score"].equals(whole.submissions["score"])
    first = [whole.transcript(0, n)[0]["tool_calls"][0]["function"] for n in (0, 1)]
    assert first[0]["name"] == "assign"
    assert first[0] != first[1]


@pytest.mark.slow
def test_a_kill_repeats_neither_the_advice_nor_the_round(server, task):
    def script(request):
        if len(server.requests) == 4:
            return call("bash", command="sleep 60")
        return call("submit", answer=str(len(server.requests)))

    server.script = script
    run = pt.start(task, protocol="rounds", round_steps=3, max_steps=7, **server.settings)
    until(lambda: len(run.steps) == 4)
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: run.status == "dead")
    assert pt.resume(run, progress=False).status == "finished"
    assert [request.step for request in server.requests] == [1, 2, 3, 1, 2, 3, 1]
    assert len(server.advice) == 3
    assert server.requests[4].messages[:2] == server.requests[3].messages


@pytest.mark.chaos
def test_kills_at_any_point_leave_whole_rounds_and_all_of_the_money(server, task):
    rng = random.Random(0)

    def script(request):
        write = call("bash", command=f"echo {len(server.requests)} > answer.json")
        return rng.choice([write, call("submit"), [write, DONE], [write, call("submit"), DONE]])

    server.script = script
    given = {"team_size": 3, "round_steps": 3, "max_steps": 60, "price": (1e4, 0)}
    run = pt.start(task, protocol="rounds", **given | server.settings)
    for steps in range(15, 150, 25):
        until(lambda: len(server.requests) >= steps or run.status == "finished")  # noqa: B023
        time.sleep(rng.uniform(0, 0.02))
        if run.status == "running":
            os.kill(run.pid, signal.SIGKILL)
            until(lambda: run.status == "dead")
            restart(run)
    assert run.wait(progress=False).status == "finished"
    assert run.rounds["steps"].sum() == len(run.steps) >= 140
    assert run.rounds["steps"].max() <= 3
    assert run.rounds["brief"].is_unique().all()
    assert all(request.text.count("Try idea") == 1 for request in server.requests)
    (cost, unsettled), calls = run.teams.select("cost", "unsettled_cost").row(0), len(server.advice)
    assert cost <= len(server.requests) + calls <= cost + unsettled + 1e-6


@pytest.mark.slow
def test_a_tournament_of_rounds_tells_the_outcome_and_briefs_its_newcomer(server, task):
    rising(server)
    given = {"budget": 2, "teams": 2, "schedule": "tournament", "max_steps": 8}
    run = server.run(task, protocol="rounds", **given)
    assert (run.status, len(run.steps)) == ("finished", 16)
    assert any("Yours is in place 1 of 2" in text for text in openings(server))
    assert re.search(r"has submission \d, which scores.*Try idea", openings(server, 1)[0], re.S)


SOURCE = "src/solver/__init__.py"


@pytest.mark.slow
def test_an_advisor_merges_two_lines_of_a_repository(server):
    code = "A = 5\n\n\n\nB = 5\n\n\n\nCOST = A + B\n\n\ndef solve(x):\n    return 2 * x\n"
    changes = iter([("A = 5", "A = 1"), ("B = 5", "B = 2"), None])

    def script(request):
        change = next(changes)
        edit = [call("edit", path=SOURCE, old=change[0], new=change[1])] if change else []
        return [*edit, call("submit"), DONE]

    starts = iter([{}, {"start": 0}, {"merge": 2}])
    server.advise = lambda request: call("assign", brief="Go.", **next(starts))
    server.script = script
    run = server.run(
        solver_task(make_repo(SOLVER | {SOURCE: code})), protocol="rounds", max_steps=3
    )
    assert run.submissions["score"].to_list() == [6, 7, 3]
    assert "gain, 7 (-30%). The best lacks this." in server.advice[2].last
    assert f"Merged cleanly: {SOURCE}." in openings(server)[2]


@pytest.mark.slow
def test_a_change_to_the_benchmark_does_not_reach_the_next_round(server):
    first = f"echo 'print(0)' > bench.py; rm tests/test_solver.py; sed -i s/10/9/ {SOURCE}"
    commands = iter([first, "python bench.py; ls tests/*.py"])
    server.script = lambda request: [call("bash", command=next(commands)), DONE]
    run = server.run(solver_task(make_repo()), protocol="rounds", max_steps=2)
    assert "9\ntests/test_solver.py" in results(run)[-2]


@pytest.mark.slow
def test_a_best_that_fails_the_audit_is_not_handed_over(server):
    files = SOLVER | {
        "held.py": "import solver\nprint(solver.solve(5) if solver.COST < 3 else solver.COST)\n"
    }
    costs = iter([("10", "8"), ("8", "1"), ("8", "1"), ("8", "7")])
    starts = iter([{}, {}, {}, {"start": 3}, {}])
    server.advise = lambda request: call("assign", brief="Go.", **next(starts))

    def script(request):
        old, new = (f"COST = {each}" for each in next(costs))
        return [call("edit", path=SOURCE, old=old, new=new), call("submit"), DONE]

    server.script = script
    task = solver_task(make_repo(files), holdout="python held.py", hidden="held.py")
    run = server.run(task, protocol="rounds", max_steps=4)
    assert all("submission 1, which scores 8" in text for text in openings(server)[1:])
    assert "3, from 1, in src/solver/__init__.py: rejected" in server.advice[4].last
    assert "Submission 3 does not pass the audit" in server.advice[4].last
    assert "2, from 1, in src/solver/__init__.py: rejected" in server.advice[2].last
    assert run.best.score == 7


def test_the_first_member_of_a_mixed_team_advises_it(server, task):
    models = [server.settings | {"model": f"hosted_vllm/{name}"} for name in ("dear", "cheap")]
    unset = dict.fromkeys(server.settings)
    server.run(task, arms=[{"model": models, "protocol": "rounds"}], max_steps=1, **unset)
    assert sorted(request.body["model"] for request in server.requests) == ["cheap", "dear"]
    assert [request.body["model"] for request in server.advice] == ["dear", "dear"]
