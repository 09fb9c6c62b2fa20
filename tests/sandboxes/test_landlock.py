"""What namespaces give for nothing, and the Landlock sandbox has to see to itself."""

import os
import select
import socket
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, count_task

from parallel_teams.sandboxes import _base, landlock
from parallel_teams.util.errors import SetupError

OLDER = [pytest.param(f"landlock {abi}", marks=pytest.mark.landlock) for abi in (1, 4)]
each_kernel = pytest.mark.parametrize("kind", ["landlock", *OLDER])


def python(run, *lines):
    """The outcome of each line: "ok", or the kind of its error."""
    (run.workspace / "lines").write_text("\n".join(lines))
    code = """import fcntl, os, resource, signal
from socket import *
for line in open("lines"):
    try: exec(line); print("ok")
    except OSError as error: print(type(error).__name__)"""
    return run(f"python -c '{code}'").output.split()


@each_kernel
def test_a_file_outside_cannot_be_changed_in_any_way(shell, kind, tmp_path):
    (tmp_path / "corpus").mkdir()
    files = [tmp_path / "private", tmp_path / "corpus/shown"]
    for file in files:
        file.write_text("whole")
    before, run = [file.stat() for file in files], shell(kind, data="corpus")
    changes = "os.chmod({}, 0)", "os.utime({}, (1, 1))", "os.truncate({}, 0)"
    changes += ("os.setxattr({}, 'user.a', b'1')",)
    targets = *(repr(str(file)) for file in files), "'link'", "os.open('corpus/shown', 0)"
    run(f"ln -s {files[0]} link")
    lines = [change.format(target) for change in changes for target in targets]
    outcomes = python(run, *lines, "os.open('corpus/shown', os.O_RDONLY | os.O_TRUNC)")
    assert len(outcomes) == 17
    assert "ok" not in outcomes
    assert [file.stat().st_ctime_ns for file in files] == [each.st_ctime_ns for each in before]


@each_kernel
def test_a_process_outside_cannot_be_touched(shell, kind):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as bystander:
        pid, niceness = bystander.pid, os.getpriority(os.PRIO_PROCESS, 0)
        outcomes = python(
            shell(kind),
            f"os.kill({pid}, 9)",
            f"os.killpg({pid}, 9)",
            f"signal.pidfd_send_signal(os.pidfd_open({pid}), 9)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
            f"resource.prlimit({pid}, resource.RLIMIT_CPU, (0, 0))",
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            f"os.setpriority(os.PRIO_PGRP, {pid}, 19)",
            f"os.sched_setaffinity({pid}, [0])",
            *(f"open('/proc/{pid}/{name}')" for name in ("cmdline", "environ", "mem")),
        )
        assert (bystander.poll(), os.getpriority(os.PRIO_PROCESS, pid)) == (None, niceness)
        bystander.kill()
    assert len(outcomes) == 11
    assert "ok" not in outcomes


@each_kernel
def test_the_machines_loopback_is_closed_and_its_own_servers_work(shell, kind):
    run = shell(kind)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(address := tcp.getsockname())
        outcomes = python(
            run,
            f"socket().connect({address})",
            f"socket().sendto(b'x', MSG_FASTOPEN, {address})",
            f"socket(type=SOCK_DGRAM).sendto(b'x', {address})",
            "socket().listen()",
            "socket(proto=IPPROTO_MPTCP)",
            "s = create_server(('', 0)); create_connection(s.getsockname()).send(b'x')",
            "assert s.getsockname()[0] == '127.0.0.1' and s.accept()[0].recv(1) == b'x'",
            "u = create_server('own', family=AF_UNIX); socket(AF_UNIX).connect('own')",
            "open('port', 'w').write(str(s.getsockname()[1]))",
        )
        assert not select.select([tcp, udp], [], [], 0)[0]
    assert [each == "ok" for each in outcomes] == [False] * 5 + [True] * 4
    port = int((run.workspace / "port").read_text())
    with socket.create_server(("127.0.0.1", port)):  # it has passed to someone else
        assert run(f"echo > /dev/tcp/127.0.0.1/{port}").returncode


@each_kernel
def test_everyday_work_goes_on(shell, kind, tmp_path):
    (tmp_path / "pyproject.toml").write_text("of the user's project, above the run")
    run = shell(kind)
    pool = "import multiprocessing as m; print(m.get_context('forkserver').Pool(2).map(abs, [-3]))"
    commands = {
        "mkdir d; echo 'echo 1' > d/a; chmod +x d/a; touch -d 2001-01-01 d/a; d/a": "1",
        "tar cf t d; rm -r d; tar xf t; cp -p d/a b; mv b d/; date -r d/b +%Y": "2001",
        "git init -q r; cd r; git -c user.name=a -c user.email=a commit -qm 2 --allow-empty;"
        "git log --format=%s": "2",
        f'python -c "{pool}"': "[3]",
        "cat <(echo 4) > /dev/stderr": "4",
        "timeout 0.1 sleep 9; echo $?": "124",
        "sleep 9 & kill $!; wait $!; echo $?": "143",
        "grep -c ^Name: /proc/self/status": "1",
        f"test -e {tmp_path}/pyproject.toml; echo $?": "1",
    }
    assert {command: run(command).output.strip() for command in commands} == commands


def test_the_launchers_packages_cannot_be_read(shell):
    run = shell("landlock")
    for file in (ROOT / "parallel_teams/tasks/groundwater.py", pytest.__file__, "/etc/shadow"):
        assert "Permission denied" in run(f"cd /; cat .{file}").output


def test_temporary_files_go_where_no_temp_folder_is_given(tmp_path):
    task = count_task()
    command = ["bash", "-c", "cd $TMPDIR && mkdir a && touch a/b && chmod 0 a && pwd"]
    process = landlock.Landlock(task, task).start(command, tmp_path, stdout=subprocess.PIPE)
    temporary = Path(process.communicate()[0].decode().strip())
    assert temporary.name == "tmp"
    assert not temporary.parent.exists()


def test_auto_takes_it_where_bubblewrap_cannot_start_and_says_so(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(_base, "bubblewrap_starts", lambda: False)
    monkeypatch.setenv("PARALLEL_TEAMS_LANDLOCK_ABI", "1")
    landlock._announce.cache_clear()
    (sandbox := _base.make_sandbox("auto", task := count_task(), task)).prepare()
    assert not capsys.readouterr().err  # or each verifier's worker would repeat the launcher
    sandbox.announce()
    said = capsys.readouterr().err
    assert "Landlock (ABI 1), since bubblewrap cannot start" in said
    assert "only by copying" in said

    (run := tmp_path / "corpus/run").mkdir(parents=True)
    with pytest.raises(SetupError, match="cannot hide one part of a folder"):
        _base.make_sandbox("auto", nested := count_task(data="corpus"), nested, [run]).check()
    monkeypatch.setenv("PARALLEL_TEAMS_LANDLOCK_ABI", "0")
    with pytest.raises(SetupError, match=r"Neither bubblewrap nor Landlock.*has no Landlock"):
        _base.make_sandbox("auto", task, task).check()
