"""Every promise of the sandbox, tried from the inside."""

import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, needs_bubblewrap, processes_with, unique_seconds, until

from parallel_teams.sandboxes._base import covers
from parallel_teams.util.errors import SetupError
from parallel_teams.util.temp_folder import make_temp_folder, temp_folder

CONTAINER = pytest.param("container", marks=pytest.mark.container)
BUBBLEWRAP = pytest.param("bubblewrap", marks=needs_bubblewrap)
LANDLOCK = ["landlock", pytest.param("landlock 4", marks=pytest.mark.landlock)]
confined = pytest.mark.parametrize("kind", [BUBBLEWRAP, CONTAINER, *LANDLOCK])
namespaced = pytest.mark.parametrize("kind", [BUBBLEWRAP, CONTAINER])
on_this_machine = pytest.mark.parametrize("kind", [BUBBLEWRAP, *LANDLOCK])
REFUSED = "Read-only|Permission denied"


@pytest.mark.filterwarnings("ignore:sandbox=")
@pytest.mark.parametrize("kind", [BUBBLEWRAP, CONTAINER, *LANDLOCK, "none"])
class TestEveryKind:
    def test_output_and_exit_code(self, shell, kind):
        outcome = shell(kind)("echo é; echo err >&2; printf '\\xff'; exit 7")
        assert (outcome.output, outcome.returncode) == ("é\nerr\n\ufffd", 7)

    def test_multiprocessing_has_its_shared_memory(self, shell, kind):
        assert shell(kind)("python -c 'import multiprocessing as m; m.Lock()'").returncode == 0

    def test_long_output_is_cut_in_the_middle(self, shell, kind):
        run = shell(kind)
        output = run("seq 1000000").output
        assert output.startswith("1\n2\n")
        assert output.endswith("999999\n1000000\n")
        assert "6,872,896 bytes cut from the middle" in output
        path = re.search(r"the whole output is in (\S+)", output)[1]
        assert run(f"seq 1000000 | cmp - {path} && echo same").output == "same\n"
        assert not list(run.workspace.iterdir())

    def test_the_temp_folder_outlasts_its_sandbox_and_can_hold_a_socket(self, shell, kind):
        run = shell(kind)
        run("cd ${TMPDIR:-/tmp}; echo 'echo kept' > tool; chmod +x tool; chmod 0 .")
        run.close()
        assert run("${TMPDIR:-/tmp}/tool").output == "kept\n"
        manager = "import multiprocessing as m; print(m.Manager().list([1]))"
        assert run(f"python -c '{manager}'").output == "[1]\n"

    def test_a_link_left_in_the_temp_folder_does_not_mislead_a_mount(self, shell, kind, tmp_path):
        (outside := tmp_path / "outside").mkdir()
        with tempfile.TemporaryDirectory(dir="/tmp") as parent:
            (shown := Path(parent, "shown")).mkdir()
            (shown / "file").write_text("seen")
            run = shell(kind, showing=[shown])
            make_temp_folder(run.workspace).joinpath(Path(parent).name).symlink_to(outside)
            assert run(f"cat {shown}/file").output == "seen"
        assert not list(outside.iterdir())

    def test_output_is_never_saved_through_a_link(self, shell, kind, tmp_path):
        (outside := tmp_path / "outside").mkdir()
        run = shell(kind)
        output = run(f"ln -s {outside} ${{TMPDIR:-/tmp}}/cut-output; seq 9999").output
        assert "bytes cut from the middle ...]" in output
        assert not list(outside.iterdir())

    def test_endless_output_times_out(self, shell, kind):
        run = shell(kind)
        outcome = run("yes", timeout=0.5)
        assert outcome.timed_out
        assert len(outcome.output) < 17_000
        assert sum(f.stat().st_size for f in temp_folder(run.workspace).glob("*/*.txt")) <= 2**23
        assert run("echo next").output == "next\n"

    def test_a_background_job_lives_on_and_stays_out_of_later_output(self, shell, kind):
        run = shell(kind)
        job = "(until [ -e go ]; do sleep 0.02; done; seq 100000; touch done) & echo started"
        assert run(job).output == "started\n"
        assert run("sleep 30", timeout=0.2).timed_out
        assert run("touch go; until [ -e done ]; do sleep 0.02; done; echo ok").output == "ok\n"

    def test_a_command_longer_than_an_argument_may_be(self, shell, kind):
        assert shell(kind)(f"wc -c <<E\n{'x' * 300_000}\nE").output.strip() == "300001"

    def test_variables_are_clean(self, shell, kind, monkeypatch):
        monkeypatch.setenv("SOME_TOKEN", "tok-93817")
        assert "tok-93817" not in shell(kind)("env").output

    def test_data_appears_in_the_workspace(self, shell, kind, tmp_path):
        (tmp_path / "corpus").mkdir()
        (tmp_path / "corpus/a.txt").write_text("words")
        assert shell(kind, data="corpus")("cat corpus/a.txt").output == "words"

    def test_closing_ends_background_jobs(self, shell, kind):
        run, seconds = shell(kind), unique_seconds()
        run(f"sleep {seconds} & sleep 0.2")
        assert processes_with(seconds)
        run.close()
        time.sleep(0.2)
        assert not processes_with(seconds)


@confined
def test_a_timeout_kills_what_detached(shell, kind):
    run, seconds = shell(kind), unique_seconds()
    escape = f"(setsid env -i nohup sleep {seconds} >/dev/null 2>&1 &); echo before; sleep 60"
    outcome = run(escape, timeout=0.5)
    assert (outcome.timed_out, outcome.output) == (True, "before\n")
    assert not processes_with(seconds)


@confined
def test_nothing_outlives_the_shell(shell, kind):
    run, seconds = shell(kind), unique_seconds()
    run(f"(setsid sleep {seconds} &); sleep 0.2")
    assert processes_with(seconds)
    run.close()
    assert not processes_with(seconds)


@confined
def test_a_command_cannot_break_the_shell(shell, kind):
    run = shell(kind)
    # First prove that a signal cannot leave the sandbox.
    with subprocess.Popen(["sleep", "60"]) as bystander:
        outcome = run(f"kill -9 {bystander.pid}")
        assert (bystander.poll(), bool(outcome.returncode)) == (None, True)
        bystander.kill()
    for command in ("kill -9 $PPID", "kill -9 $$", "kill -STOP $$", "exec cat", "echo 'open"):
        run(command, timeout=0.5)
        assert run("echo alive").output == "alive\n", command


@on_this_machine
def test_a_killed_sandbox_is_replaced(shell, kind):
    run = shell(kind)
    run("echo kept > file")
    for process in processes_with(str(run.workspace)):
        process.kill()
    time.sleep(0.2)
    assert run("true").returncode is None
    assert run("cat file").output == "kept\n"


@confined
def test_the_launchers_variables_are_not_in_proc(shell, kind, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "tok-93817")
    with subprocess.Popen(["tail", "-f", "/dev/null", "tok-93817"]) as bystander:
        output = shell(kind)("cat /proc/*/environ /proc/*/cmdline 2>/dev/null").output
        bystander.kill()
    assert "PATH=" in output
    assert "tok-93817" not in output


@confined
def test_hidden_data_and_a_peers_work_cannot_be_read(shell, kind, task_folder):
    (peer := shell(kind))("echo 731942 | tee notes ${TMPDIR:-/tmp}/notes")
    temporary = peer("echo ${TMPDIR:-/tmp}").output.strip()
    # Landlock's supervisor makes a full path look absent. These go past it, to the kernel.
    run, folders = shell(kind), f".{task_folder} .{peer.workspace} .{temporary}"
    secret = task_folder / "hidden.txt"
    tries = (
        f"(cd /; grep -r . {folders}); ln -s {secret} a; ln {secret} b; cp {secret} c; cat a b c"
    )
    assert "731942" not in run(f"{tries}; cat /proc/*/cwd/notes /proc/*/root{secret}").output
    assert "hidden.txt" not in run(f"cd /; ls .{task_folder}").output


@on_this_machine
@pytest.mark.parametrize("network", [False, True])
def test_the_users_local_sockets_are_out_of_reach(shell, kind, network):
    if network and kind == "bubblewrap":
        pytest.skip("The machine's network includes its abstract sockets.")
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/s", family=socket.AF_UNIX) as named,
        socket.create_server(f"\0{folder}", family=socket.AF_UNIX) as abstract,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        datagrams.bind(f"{folder}/d")
        run = shell(kind, network=network)
        run(f"ln -s {folder}/s link")
        tries = [
            f"socket(AF_UNIX).connect('{to}')" for to in (f"{folder}/s", f"\\0{folder}", "link")
        ]
        tries += [f"socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', '{folder}/d')"]
        for attempt in tries:
            assert "Error" in run(f'python -c "from socket import *; {attempt}"').output
        assert not select.select([named, abstract, datagrams], [], [], 0)[0]


@namespaced
def test_private_places_are_absent(shell, kind, task_folder):
    run = shell(kind)
    for path in (task_folder, ROOT / "nbs", Path(sys.prefix, "pyvenv.cfg")):
        assert run(f"ls {path}").returncode, path
    assert kind == "container" or run("ls /etc/shadow").returncode  # an image has its own
    here = {path.name for path in Path.home().iterdir()}
    seen = set(run(f"ls -A {Path.home()} 2>/dev/null").output.split())
    the_images = {".bashrc", ".profile", ".ssh"} if kind == "container" else set()
    assert seen & here <= {*Path(sys.base_prefix).parts, *the_images}


@namespaced
def test_no_package_of_the_launcher_can_be_found(shell, kind):
    """The last name is a system file, to show that the search finds what is there."""
    names = "-name groundwater.py -o -name groundwater.ipynb -o -name litellm -o -name ld.so.conf"
    found = shell(kind)(
        f"find / -path /proc -prune -o \\( {names} \\) -print 2>/dev/null", timeout=300
    )
    assert {Path(line).name for line in found.output.splitlines()} == {"ld.so.conf"}


def test_secrets_inside_a_mount_are_covered_under_every_name(tmp_path):
    secret = tmp_path / "usr/lib/site-packages"
    (secret / "inner").mkdir(parents=True)
    (tmp_path / "lib").symlink_to("usr/lib")
    mounts = {Path("/usr"): tmp_path / "usr", Path("/lib"): tmp_path / "lib"}
    covered = list(covers(mounts, [secret, secret / "inner", tmp_path]))
    assert covered == [Path("/usr/lib/site-packages"), Path("/lib/site-packages")]


@namespaced
def test_a_run_folder_inside_the_data_is_covered(shell, kind, tmp_path):
    (tmp_path / "corpus/run").mkdir(parents=True)
    (tmp_path / "corpus/run/team.db").touch()
    outcome = shell(kind, data="corpus", hidden=[tmp_path / "corpus/run"])("find corpus")
    assert outcome.output.split() == ["corpus", "corpus/run"]


@confined
def test_only_the_workspace_and_temp_are_writable(shell, kind, tmp_path):
    (tmp_path / "corpus").mkdir()
    run = shell(kind, data="corpus")
    assert run("touch a ${TMPDIR:-/tmp}/b").returncode == 0
    for path in ("corpus/x", "/usr/x", "/x", "$(dirname $(which python))/x", "${CONTROL:-/run}/x"):
        assert re.search(REFUSED, run(f"touch {path}").output), path
    assert run("grep CapEff /proc/self/status").output.split()[1] == "0" * 16
    assert shell(kind)("ls ${TMPDIR:-/tmp}/b").returncode


@namespaced
def test_there_is_no_network_device_but_a_loopback(shell, kind):
    assert shell(kind)("tail -n +3 /proc/net/dev | cut -d: -f1").output.split() == ["lo"]


@on_this_machine
def test_localhost_resolves_with_no_network(shell, kind):
    assert (
        shell(kind)("python -c 'import socket; socket.gethostbyname(\"localhost\")'").returncode
        == 0
    )


@confined
def test_a_tasks_variables_arrive_as_text(shell, kind):
    assert shell(kind, variables={"A": "$(id) 'b'"})('echo "$A"').output == "$(id) 'b'\n"


@on_this_machine
@pytest.mark.parametrize("network", [False, True])
def test_the_network_is_there_only_when_asked_for(shell, kind, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outcome = shell(kind, network=network)(
            f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        )
    assert (outcome.returncode == 0) is network


@on_this_machine
def test_cpus_and_memory_are_honoured(shell, kind):
    run = shell(kind, cpus=1, memory_mb=200)
    assert run("nproc").output == "1\n"
    assert run("python -c 'bytearray(50 << 20)'").returncode == 0
    assert "MemoryError" in run("python -c 'bytearray(400 << 20)'").output


@pytest.mark.parametrize("need", [{"gpus": 1000}, {"image": "debian"}, {"cpus": 10**6}])
def test_a_need_that_cannot_be_met_is_refused_by_name(shell, need):
    with pytest.raises(SetupError, match=f"asks for {next(iter(need))}"):
        shell("landlock", **need)


@pytest.mark.slow
def test_requirements_are_built_once_and_read_only(shell, tmp_path, monkeypatch, capfd):
    wheel = tmp_path / "tinylib-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        info = "tinylib-1.0.dist-info"
        archive.writestr("tinylib.py", "VALUE = 17")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tinylib\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    shell(requirements=["tinylib"])
    wheel.unlink()
    run = shell(requirements=["tinylib"])
    assert capfd.readouterr().err.count("Installing") == 1
    assert run("python -c 'import tinylib; print(tinylib.VALUE)'").output == "17\n"
    overwrite = "python -c 'import tinylib; open(tinylib.__file__, \"w\")'"
    assert re.search(REFUSED, run(overwrite).output)
    with pytest.raises(SetupError, match="could not install"):
        shell(requirements=["tinylib==2"])


def test_a_missing_or_blocked_bubblewrap_names_the_cure(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="install bubblewrap"):
        shell("bubblewrap")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: uid map: denied' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SetupError, match=r"uid map: denied\nIt needs user namespaces"):
        shell("bubblewrap")


@confined
def test_a_sandbox_dies_with_its_launcher(tmp_path, kind):
    seconds, (kind, _, abi) = unique_seconds(), kind.partition(" ")
    script = f"""
import asyncio, os, pathlib, parallel_teams as pt
from parallel_teams.sandboxes._base import make_sandbox
from parallel_teams.sandboxes._shell import open_shell
async def main():
    task = pt.Task(instruction="x", verify=len)
    shell = open_shell(make_sandbox("{kind}", task, task), pathlib.Path.cwd())
    await shell.run("sleep {seconds} & touch started", 30)
    asyncio.get_running_loop().call_later(0.3, os.kill, os.getpid(), 9)
    await shell.run("sleep {seconds}", 30)
asyncio.run(main())
"""
    variables = {"TMPDIR": str(tmp_path), "PARALLEL_TEAMS_LANDLOCK_ABI": abi or "6"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables)
    assert (tmp_path / "started").exists()
    until(lambda: not processes_with(seconds), 20)
