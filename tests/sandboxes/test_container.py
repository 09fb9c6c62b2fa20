"""What is particular to containers, on real Podman. test_sandbox.py has the shared promises."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import IMAGE, call, count_task, results, unique_seconds, until

import parallel_teams as pt
from parallel_teams.sandboxes.container import Container, Engine, find_engine
from parallel_teams.util.hardware import usable_cores

pytestmark = pytest.mark.container


def containers_with(word):
    listed = find_engine().run("ps", "--all", "--no-trunc", "--format", "{{.Command}} {{.Mounts}}")
    return [line for line in listed.stdout.splitlines() if word in line]


def test_a_task_folder_with_a_dockerfile(server, task_folder):
    (task_folder / "image").mkdir()
    (task_folder / "image/start.txt").write_text("731900")
    lines = f"FROM {IMAGE}", "ENV STEP=40", "COPY start.txt /app/", "ENTRYPOINT false"
    (task_folder / "image/Dockerfile").write_text("\n".join(lines))
    (task_folder / "task.toml").write_text(
        'dockerfile = "image/Dockerfile"\nworkdir = "/app"\nsubmit = "guess.sh"\nfloor = -1e9'
    )
    (task_folder / "verify.py").write_text(
        "def verify(submission):\n"
        "    return float(submission.run('test ! -e /opt/mine && bash guess.sh').stdout or 0)"
    )
    write = "touch /opt/mine && ls /app && echo 'echo $(($(cat start.txt) + STEP))' > guess.sh"
    server.play([call("bash", command=write), call("submit")])
    run = server.run(task_folder, team_size=2, max_steps=1)
    assert results(run)[0].split()[:2] == ["notes.txt", "start.txt"]
    assert run.agents["score"].to_list() == [731940] * 2
    with pytest.raises(ValueError, match='Use sandbox="container"'):
        server.run(task_folder, sandbox="bubblewrap")


def test_an_image_keeps_its_own_tmp_and_the_temp_folder_is_beside_it(shell):
    run = shell("container", image=IMAGE)
    run("echo kept > $TMPDIR/mine; touch /tmp/gone")
    assert "is in /agent-tmp/cut-output/1.txt" in run("seq 9999").output
    run.close()
    assert run("cat $TMPDIR/mine; ls -A /tmp; tail -1 $TMPDIR/*/1.txt").output == "kept\n9999\n"


def test_the_kernel_holds_a_container_to_its_limits(server):
    commands = [
        "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us",
        "python -c 'x = b\"x\" * 300_000_000'",
        'python -c \'import subprocess as s; [s.Popen(["sleep", "2"]) for _ in range(60)]\'',
        "sleep 3; echo alive",
    ]
    server.play([call("bash", command=command) for command in commands])
    task = count_task(cpus=1, memory_mb=100, processes=30)
    cpu, memory, processes, after = results(server.run(task, sandbox="container", max_steps=1))
    assert "100000" in cpu
    assert "exit code 137" in memory
    assert "Resource temporarily unavailable" in processes
    assert "alive\n[exit code 0]" in after


@pytest.mark.skipif(len(usable_cores()) < 2, reason="one core is for timing")
def test_a_timing_is_called_pinned_only_if_it_is(server):
    def verify(submission):
        return float(submission.run("nproc").stdout)

    run = server.run(count_task(verify=verify, timed=True), sandbox="container", max_steps=1)
    assert run.teams["timed_on"][0].endswith("unpinned") == (run.best.score > 1)


@pytest.mark.skipif(os.getuid() != 0, reason="only a Podman with root is like Docker")
def test_what_a_real_root_locks_is_handed_back(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    task = count_task(image=IMAGE)
    sandbox = Container(task, task)
    sandbox._root_is_real = True
    (workspace := tmp_path / "workspace").mkdir()
    script = "mkdir -m 700 d; touch d/f secret plain; chmod 600 secret"
    process = sandbox.start(["bash", "-c", script], workspace)
    assert process.wait() == 0
    sandbox.kill(process)
    owners = {path.name: path.stat().st_uid for path in workspace.rglob("*")}
    assert owners == {"d": 1000, "f": 1000, "secret": 1000, "plain": 0}


def test_a_dialogue_and_a_hang():
    seconds = unique_seconds()

    def verify(submission):
        assert submission.run("kill -ABRT $$").returncode == 134
        with submission.spawn("read n; echo $((2 * n)); cat answer.json", timeout=30) as program:
            program.stdin.write("21\n")
            doubled = program.stdout.readline()
        return pt.Verdict(
            float(doubled), str(submission.run(["sleep", seconds], timeout=0).timed_out)
        )

    Path("answer.json").touch()
    assert pt.verify(count_task(verify=verify), ".", sandbox="container") == pt.Verdict(42, "True")
    assert not containers_with(seconds)


def test_a_crash_leaves_no_container(server):
    seconds = unique_seconds()

    def verify(submission):
        if (submission.path / "answer.json").read_text():
            submission.run(["sleep", seconds])
        return 1

    server.play([call("bash", command="true"), call("submit", answer="1")])
    run = pt.start(count_task(verify=verify), sandbox="container", max_steps=1, **server.settings)
    until(lambda: containers_with(seconds))
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: not containers_with(seconds), 30)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RUN exit 3", "Building .* failed"),
        ("RUN rm /usr/bin/sed", "lacks a program .* sed: not found"),
    ],
)
def test_an_image_that_will_not_do_is_refused_at_launch(server, line, message):
    Path("image").mkdir()
    Path("image/Dockerfile").write_text(f"FROM {IMAGE}\n{line}")
    with pytest.raises(ValueError, match=message):
        server.run(count_task(dockerfile="image/Dockerfile"))


def test_an_engine_that_gives_out_is_not_the_agents_fault(server, tmp_path, monkeypatch):
    """A stand-in that passes the check at launch, and then cannot start anything."""
    (engine := tmp_path / "engine").write_text(
        '#!/bin/sh\ncase "$*" in *supervisor*|*started*) echo no space >&2; exit 125;; esac\n'
        'exec podman "$@"'
    )
    engine.chmod(0o755)
    monkeypatch.setenv("PARALLEL_TEAMS_ENGINE", str(engine))
    server.play([call("submit", answer="1"), call("bash", command="true")])
    task = count_task(verify=lambda submission: submission.run("true").returncode)
    run = server.run(task, sandbox="container", max_steps=1)
    assert run.submissions["status"].to_list() == ["error"]
    assert run.teams["status"][0] == "failed"
    assert "did not start. no space" in run.teams["detail"][0]


def test_podman_under_the_name_docker_is_known(tmp_path, monkeypatch):
    (script := tmp_path / "docker").write_text(
        f'#!/bin/sh\necho Emulate Docker CLI >&2\nexec {shutil.which("podman")} "$@"'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PARALLEL_TEAMS_ENGINE", str(script))
    assert Engine(str(script)).is_podman
    assert find_engine().program == shutil.which("podman")


def test_a_short_name_that_podman_cannot_place_gets_the_cure(tmp_path, monkeypatch):
    (tmp_path / "registries.conf").touch()
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    Path("image").mkdir()
    (dockerfile := Path("image/Dockerfile")).write_text("FROM made-up-name:1")
    for fetch, what in ((Engine.built, dockerfile), (Engine.pulled, "made-up-name:1")):
        with pytest.raises(ValueError, match="Add Docker Hub's host to"):
            fetch(Engine("podman"), what)


def test_a_program_that_the_image_lacks_is_named(server):
    with pytest.raises(ValueError, match=r"g\+\+: not found"):
        server.run(count_task(programs="g++"), sandbox="container")
