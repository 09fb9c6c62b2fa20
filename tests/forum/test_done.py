"""Ending a context, and finishing for good. The model is a script."""

import pytest
from helpers import call, count_task
from repos import rehearse

import parallel_teams as pt
from parallel_teams.protocols import forum, verified_ideas
from parallel_teams.team.briefings import start_again

DONE = call("done", notes="Odd numbers are best.")


def in_turn(server, *replies):
    server.script = lambda request: replies[len(server.requests) - 1]


@pytest.mark.parametrize(("reply", "steps"), [(DONE, 2), ("I have finished.", 4)])
def test_an_agent_that_is_done_stops_and_that_is_no_failure(server, task, reply, steps, recwarn):
    server.script = lambda request: reply
    run = server.run(task, max_steps=50, max_cost=100, price=(1e4, 0)).wait(progress=False)
    assert run.agents.select("steps", "stop_reason", "cost").row(0) == (steps, "done", steps)
    assert run.status == "finished"
    assert not [each for each in recwarn if "retired" in str(each.message)]


def test_a_gain_earns_another_context_which_has_the_facts_and_no_history(server, task):
    five, six, two = (call("submit", answer=n, note=f"try {n}") for n in "562")
    in_turn(server, [five, DONE], [six, DONE], [two, DONE])
    run = server.run(task, max_steps=50)
    assert run.agents.select("steps", "stop_reason").row(0) == (3, "done")
    _, opening = server.requests[2].messages
    for part in ("You are agent 0", "which scores 6", '"try 5"', "Odd numbers", "48 steps]"):
        assert part in opening["content"]
    assert "50 steps" not in opening["content"]


def test_fresh_contexts_do_not_raise_the_limits(server, task):
    server.script = lambda request: [call("submit", answer=str(len(server.requests))), DONE]
    assert server.run(task, max_steps=5).agents.select("steps", "stop_reason").row(0) == (
        5,
        "max_steps",
    )


def test_with_final_feedback_a_change_to_the_files_is_something_new(server):
    write = [call("bash", command=f"echo {n} > answer.json") for n in (1, 2, 2)]
    in_turn(server, *([each, DONE] for each in write))
    run = server.run(count_task(feedback="final"), max_steps=50)
    assert (run.agents["steps"][0], run.best.score) == (3, 2)


def test_a_reply_that_was_cut_off_is_no_decision_to_stop(server, task):
    server.script = lambda request: {"message": {"content": "Hm"}, "finish_reason": "length"}
    assert server.run(task, max_steps=50).agents["stop_reason"][0] == "retired"


@pytest.mark.slow
def test_only_a_hint_brings_back_an_agent_that_is_done(server, task):
    server.script = lambda request: DONE
    with pytest.warns(UserWarning, match="higher ones give it no more steps"):
        run = pt.resume(server.run(task, max_steps=10), max_steps=20, progress=False)
    assert run.agents.select("steps", "stop_reason").row(0) == (2, "done")
    with pytest.warns(UserWarning, match="unless the run is extended"):
        run.hint("Try seven.")
    with pytest.warns(UserWarning, match="Every agent has finished"):
        run = pt.resume(run, max_steps=30, progress=False)
    assert run.agents.select("steps", "stop_reason").row(0) == (3, "done")
    assert "Try seven." in server.requests[-1].last


@pytest.mark.parametrize(
    ("protocol", "start"),
    [(forum.PROTOCOL, "20"), (verified_ideas.PROTOCOL, "5"), (pt.Protocol(name="ring"), "5")],
)
def test_a_fresh_context_is_no_way_round_a_protocol_and_loses_no_file(protocol, start):
    async def script(first, second):
        await first("submit", answer="20")
        await second("submit", answer="5")
        await second("bash", command="echo 6 > answer.json")
        await second("done")
        briefing = await start_again(second.agent)
        assert ("20" in briefing.text) == (start == "20")
        files = await second("bash", command="cat forum/before-at-step-0/answer.json answer.json")
        assert files.startswith(f"6\n{start}\n")

    rehearse(None, script, protocol, size=2)


def test_a_tasks_own_done_and_merge_take_the_place_of_ours():
    def done(agent):
        """Ours."""
        return "the task's done"

    def merge(agent):
        """Ours."""
        return "the task's merge"

    async def script(actor, _):
        assert [await actor(name) for name in ("done", "merge")] == [done(None), merge(None)]

    rehearse(count_task(tools=[done, merge]), script, forum.PROTOCOL, size=2)
