"""Small projects of each kind are set up, changed by a script, built and scored."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import IMAGE, call, needs_bubblewrap, results
from repos import after, commit, git, make_repo, rehearse

import parallel_teams as pt
from parallel_teams.repo.toolchains import uv_program
from parallel_teams.util.errors import SetupError
from parallel_teams.util.messages import Message, Setting

repos = pytest.mark.repos
each_sandbox = pytest.mark.parametrize(
    "sandbox",
    [
        pytest.param("bubblewrap", marks=[repos, needs_bubblewrap]),
        pytest.param("landlock", marks=repos),
        pytest.param("container", marks=pytest.mark.container),
    ],
)
on_this_machine = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])


def task_of(files, **settings):
    return pt.Task.from_repo(make_repo(files), instruction="Raise the number.", **settings)


def scores(server, task, *edits, sandbox="auto"):
    """The starter's score, and then the score after each edit. Also what the edits printed."""
    server.play([each for edit in edits for each in (call("bash", command=edit), call("submit"))])
    run = server.run(task, max_steps=1, sandbox=sandbox)
    found = [run.teams["starter_score"][0], *run.submissions["score"]]
    return found, [said.partition("\n")[0] for said in results(run)[::2]]


@pytest.mark.slow
def test_setup_runs_once_and_build_runs_for_each_change(capsys):
    files = {"n": "1", "get.sh": "date +%N > fetched; mkdir ~/cache; echo 10 > ~/cache/weight"}
    score = "test -s fetched && echo $(($(cat built) * $(cat ~/cache/weight)))"
    task = task_of(files, setup="sh get.sh", build="cp n built", score=score, editable="n")

    async def script(actor):
        assert (await after(actor, "echo 2 > n; echo 99 | tee built ~/cache/weight"))["score"] == 20
        assert "The build failed: `cp n built`" in (await after(actor, "rm n"))["feedback"]

    rehearse(task, script)
    assert pt.verify(task, "solver").score == 10
    assert capsys.readouterr().err.count("Running `setup`") == 1


def test_only_the_setup_has_a_network_and_it_has_no_keys_or_hidden_files(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    reach = f": > /dev/tcp/127.0.0.1/{server.server_port}"
    setup = f'{reach} && test -z "$OPENAI_API_KEY" -a ! -e secret -a ! -e {Path.cwd()}/solver/n'
    given = {"setup": setup, "build": f"! {{ {reach}; }}", "score": "echo 1", "hidden": "secret"}
    assert pt.verify(task_of({"n": "1", "secret": "2"}, **given), "solver").score == 1


def test_a_failing_setup_is_refused_with_its_output_and_is_tried_again():
    task = task_of({"n": "1"}, setup="echo no such data; exit 3", score="echo 1")
    for _ in range(2):
        with pytest.raises(SetupError, match=r"(?s)`setup` failed.*exited with 3.*no such data"):
            pt.verify(task, "solver")


@pytest.mark.slow
def test_the_users_setup_takes_the_place_of_a_step_that_fails():
    files = {"requirements.txt": "./no-such-folder", "n.py": "print(1)"}
    given = {"instruction": "x", "score": "python n.py", "editable": "n.py"}
    with pytest.raises(SetupError, match=r"(?s)no-such-folder.*as `setup`"):
        pt.verify(pt.Task.from_repo(repo := make_repo(files), **given), repo)
    for cure in ({"setup": "true"}, {"auto_setup": False}):
        assert pt.verify(pt.Task.from_repo(repo, **given, **cure), repo).score == 1


@pytest.mark.slow
def test_a_step_that_failed_is_tried_again_after_a_refusal(capsys):
    task = task_of(
        {"requirements-test.txt": "six", "a.py": ""}, test="python -c 'import six'", score="echo 1"
    )
    assert [pt.verify(task, "solver").status for _ in range(2)] == ["invalid"] * 2
    assert capsys.readouterr().err.count("Installing what the tests need.") == 2


@pytest.mark.slow
def test_other_data_gets_another_setup():
    repo = make_repo({"n": ""})
    for number in (1, 2):
        (data := Path(f"{number}/data")).mkdir(parents=True)
        (data / "n").write_text(str(number))
        given = {"setup": "cp data/n ready", "score": "cat ready", "data": data}
        assert pt.verify(pt.Task.from_repo(repo, instruction="x", **given), repo).score == number


def test_a_missing_toolchain_is_named(monkeypatch):
    monkeypatch.setattr("parallel_teams.repo.languages._SIGNS", {"go": ("go",)})
    monkeypatch.setattr(
        "parallel_teams.repo.languages.add_go", lambda _, r: r.programs.append("og")
    )
    with pytest.raises(SetupError, match=r"needs og, which is not on the PATH. Install it"):
        pt.verify(task_of({"go.mod": ""}, test="go test"), "solver")


@pytest.mark.parametrize(
    "sandbox", [pytest.param("bubblewrap", marks=needs_bubblewrap), "landlock"]
)
def test_a_toolchain_in_the_home_folder_comes_without_its_credentials(monkeypatch, sandbox):
    rust, cargo = Path("rustup/stable").absolute(), Path("cargo").absolute()
    programs = {
        cargo / "bin/rustc": f"echo {rust}",
        cargo / "bin/cargo": "",
        rust / "bin/cargo": "echo 7",
    }
    for file, text in programs.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{text}\n")
        file.chmod(0o755)
    (cargo / "credentials.toml").write_text("token = 'private'")
    monkeypatch.setenv("PATH", f"{cargo}/bin:{os.environ['PATH']}")
    guard = f"! cat {cargo}/credentials.toml && ! touch {rust}/bin/x"
    task = task_of({"n": ""}, setup=guard, score=f"{guard} && cargo")
    assert pt.verify(task, "solver", sandbox=sandbox).score == 7


@pytest.mark.slow
def test_a_workspace_that_has_moved_imports_its_own_copy(server):
    task = task_of(
        {"app.py": "N = 1", "n.py": "import app; print(app.N)"},
        score="python n.py",
        editable="app.py",
    )
    look = "cd / && python -c 'import app; print(app.N)' && type -P python"
    server.play(call("bash", command="echo 'N = 22' > app.py"), call("bash", command=look))
    server.run(task, max_steps=1, sandbox="landlock", out="run")
    run = pt.resume(Path("run").rename("moved"), max_steps=2, progress=False)
    assert results(run)[1].startswith(f"22\n{Path.cwd()}/moved/teams/0/agents/0/.venv/")


# Python

HEAD = "[project]\nname = 'tiny'\nversion = '1'\n"
SETUPTOOLS = "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'\n"


@each_sandbox
def test_each_workspace_has_its_own_scripts_and_entry_points(server, monkeypatch, sandbox):
    monkeypatch.delenv("PIP_NO_INDEX", raising=False)
    more = "[project.scripts]\ntiny = 'tiny:main'\n[project.entry-points.pytest11]\ntiny = 'tiny'\n"
    files = {
        "pyproject.toml": HEAD + more + SETUPTOOLS,
        "src/tiny.py": "import pytest\ntwo = pytest.fixture(lambda: 2, name='two')\n"
        "main = lambda: print(1)",
        "tests/test_it.py": "def test(two): assert two == 2",
    }
    task = task_of(files, test="pytest", score="tiny")
    edits = (
        "sed -i 's/(1)/(5)/' src/tiny.py; cd / && env -i $(type -P tiny)",
        "sed -i s/2/3/ src/tiny.py",
    )
    assert scores(server, task, *edits, sandbox=sandbox)[0] == [1, 5, None]
    assert server.requests[0].messages[0]["content"].count("pluggy, pygments, pytest, tiny") == 1


EXTENSION = {
    "pyproject.toml": HEAD + SETUPTOOLS + "[tool.setuptools]\npy-modules = ['tiny']",
    "setup.py": "from setuptools import *\n"
    "setup(ext_modules=[Extension('_tiny', ['fast.c'], optional=True)])",
    "n.h": "#define N 1\n",
    "fast.c": '#include <Python.h>\n#include "n.h"\n'
    'static PyModuleDef it = {PyModuleDef_HEAD_INIT, "_tiny", NULL, N};\n'
    "PyMODINIT_FUNC PyInit__tiny(void) { PyObject *m = PyModule_Create(&it);\n"
    'PyModule_AddIntConstant(m, "N", N); return m; }',
    "tiny.py": "try:\n    from _tiny import N\nexcept ImportError:\n    N = 100\n",
}
PRINT_N = "python -c 'import tiny; print(tiny.N)'"


@repos
@on_this_machine
def test_an_extension_is_built_from_the_submitted_source(server, sandbox):
    edits = (
        "echo '#define N 3' > n.h",
        "echo >> tiny.py; cp /bin/true _tiny*.so",
        "echo '(' >> fast.c",
    )
    assert scores(server, task_of(EXTENSION, score=PRINT_N), *edits, sandbox=sandbox)[0] == [
        1,
        3,
        3,
        None,
    ]


@repos
def test_an_extension_is_rebuilt_though_nothing_says_that_there_is_one(server):
    hidden_away = {"setup.py": "exec(open('make.in').read())", "make.in": EXTENSION["setup.py"]}
    task = task_of(EXTENSION | hidden_away, score=PRINT_N)
    assert scores(server, task, "echo '#define N 3' > n.h")[0] == [1, 3]


@repos
def test_an_extension_that_setup_py_fails_to_compile_is_refused():
    task = task_of(EXTENSION | {"n.h": "#include <absent.h>"}, score=PRINT_N)
    with pytest.raises(SetupError, match=r"(?s)does not compile.*absent.h"):
        pt.verify(task, "solver")


SIX = "python -c 'import six; print(six.__version__[2:4])'"
POETRY = "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.9'\n"


@repos
@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml", "poetry.lock"])
def test_a_lock_file_decides_the_versions(lock):
    toml = (
        POETRY + "six = '<1.16'" if lock == "poetry.lock" else HEAD + "dependencies = ['six<1.16']"
    )
    repo = make_repo({"pyproject.toml": toml, "app.py": ""})
    making, runner = {
        "uv.lock": (["lock"], "uv run"),
        "pylock.toml": (["pip", "compile", "pyproject.toml", "-o", lock], ""),
        "poetry.lock": (["tool", "run", "poetry", "lock"], "poetry run"),
    }[lock]
    subprocess.run([uv_program(), "--quiet", *making], cwd=repo, check=True)
    commit(repo, {} if lock == "poetry.lock" else {"pyproject.toml": toml.replace("<1.16", "")})
    if lock == "poetry.lock":  # which holds a digest of pyproject.toml
        text = (repo / "pyproject.toml").read_text().replace("'<1.16'", "'*'")
        (repo / "pyproject.toml").write_text(text)
        subprocess.run([uv_program(), "--quiet", *making], cwd=repo, check=True)
        commit(repo, {})
    task = pt.Task.from_repo(repo, instruction="x", score=f"{runner} {SIX}")
    assert pt.verify(task, repo).score == 15


@repos
@pytest.mark.parametrize(
    "files",
    [
        {
            "setup.py": "import setuptools\n"
            "setuptools.setup(name='a', install_requires=['six<1.16'])"
        },
        {
            "setup.py": "import setuptools as s\n"
            "s.setup(name='a', extras_require={'test': ['six<1.16']})"
        },
        {"pyproject.toml": HEAD + "[dependency-groups]\ndev = ['six<1.16']"},
        {
            "pyproject.toml": HEAD + "[project.optional-dependencies]\ntests = ['six<1.16']",
            "b/__init__.py": "",
            "c/__init__.py": "",
        },
        {"requirements/test.txt": "\ufeff-r base.txt\r\n", "requirements/base.txt": "six<1.16"},
        {"tox.ini": "[testenv]\ndeps =\n  six<1.16  # why\n  old: absent-package"},
        {"environment.yml": "channels: [conda-forge]\ndependencies: [python=3.11, six=1.15]"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_what_the_tests_need_is_found(files):
    assert pt.verify(task_of(files | {"app.py": ""}, score=SIX), "solver").score == 15


@repos
def test_a_copy_of_the_project_that_setup_installs_does_not_hide_the_workspace(server):
    layout = "[tool.setuptools]\npackage-dir = {'' = 'code'}\n"
    files = {"pyproject.toml": HEAD + SETUPTOOLS + layout, "code/tiny.py": "N = 1"}
    task = task_of(files, setup="pip install .", score=PRINT_N)
    assert scores(server, task, "echo 'N = 2' > code/tiny.py")[0] == [1, 2]


@repos
def test_the_version_comes_from_the_last_tag():
    toml = "[project]\nname = 'tiny'\ndynamic = ['version']\n"
    toml += "[tool.setuptools_scm]\nwrite_to = 'v.py'\n"
    repo = make_repo(
        {
            "pyproject.toml": toml + SETUPTOOLS.replace("'setuptools'", "'setuptools-scm'"),
            "tiny.py": "",
        }
    )
    git(repo, "tag", "v7.5")
    task = pt.Task.from_repo(repo, instruction="x", score="python -c 'import v; print(v.version)'")
    assert pt.verify(task, repo).score == 7.5


def test_an_installed_python_of_the_required_version_is_found(monkeypatch):
    from parallel_teams.repo.toolchains import find_python

    (folder := Path("pyenv/versions/3.11.99/bin").absolute()).mkdir(parents=True)
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PYENV_ROOT", str(folder.parents[2]))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("platform.python_version", lambda: "2.7")
    monkeypatch.setattr("sys.base_prefix", "/nowhere")
    assert find_python(["==3.4.*", ">=3.11"]) == Path(sys.executable).resolve()


@pytest.mark.slow
def test_a_python_or_a_conda_that_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda n, *a: None if "mamba" in n or "conda" in n else which(n, *a)
    )
    files = {
        "pyproject.toml": HEAD + "requires-python = '>=3.99'",
        "environment.yml": "",
        "a.py": "",
    }
    with pytest.raises(SetupError, match=r"(?s)environment.yml was not used.*needs Python >=3.99"):
        pt.verify(task_of(files, test="python -m unittest"), "solver")


# Other languages


@repos
@on_this_machine
@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn"])
def test_node(server, sandbox, manager):
    package = {
        "scripts": {"test": "node --test", "build": "cp n.js built.js"},
        "dependencies": {"is-number": "7.0.0", "local": "file:local"}
        if manager == "npm"
        else {"is-number": "7.0.0"},
    }
    files = {
        "package.json": json.dumps(package),
        "local/package.json": '{"name": "local", "version": "1.0.0"}',
        "n.js": "module.exports = 1",
        "n.test.js": "const ok = require('is-number')(require('./built'))\n"
        "require('node:test')('n', () => require('assert')(ok))",
    }
    task = task_of(files, test=f"{manager} test", score="node -p 'require(\"./built\")'")
    edits = "sed -i s/1/2/ n.js", "sed -i s/2/{}/ n.js"
    assert scores(server, task, *edits, sandbox=sandbox)[0] == [1, 2, None]


@repos
@on_this_machine
def test_rust_with_a_crate_from_the_users_mirror(server, monkeypatch, sandbox):
    crate = Path("mirror/one").absolute()
    (crate / "src").mkdir(parents=True)
    (crate / "Cargo.toml").write_text("[package]\nname = 'one'\nversion = '1.0.0'")
    (crate / "src/lib.rs").write_text("pub const ONE: u8 = 1;")
    (crate / ".cargo-checksum.json").write_text(json.dumps({"files": {}, "package": "0" * 64}))
    mirror = f"[source.crates-io]\nreplace-with = 'm'\n[source.m]\ndirectory = '{crate.parent}'"
    Path("config.toml").write_text(mirror)
    monkeypatch.setenv("CARGO_HOME", str(Path.cwd()))
    files = {
        "Cargo.toml": "[package]\nname = 'tiny'\nversion = '0.1.0'\nedition = '2021'\n"
        "[dependencies]\none = '1'",
        "src/main.rs": 'const N: u8 = one::ONE;\nfn main() { print!("{N}") }\n'
        "#[test] fn t() { assert!(N < 5) }",
    }
    task = task_of(files, test="cargo test", score="target/release/tiny")
    edits = (
        "sed -i 's/ONE/ONE + 1/' src/main.rs; cargo test 2>&1 | grep -c Compiling",
        "sed -i 's/+ 1/+ 7/' src/main.rs",
    )
    assert scores(server, task, *edits, sandbox=sandbox) == ([1, 2, None], ["1", "[exit code 0]"])


@repos
@on_this_machine
def test_go_in_a_folder_of_the_repository(server, sandbox):
    files = {
        "api/go.mod": "module tiny\ngo 1.19\n",
        "api/main.go": 'package main\nimport "fmt"\nconst N = 1\nfunc main() { fmt.Println(N) }\n',
        "api/n_test.go": 'package main\nimport "testing"\n'
        "func TestN(t *testing.T) { if N > 5 { t.Fail() } }\n",
    }
    task = task_of(files, test="cd api && go test ./...", score="cd api && ./tiny")
    edits = "sed -i 's/= 1/= 2/' api/main.go", "sed -i 's/= 2/= 7/' api/main.go"
    assert scores(server, task, *edits, sandbox=sandbox)[0] == [1, 2, None]


C = {
    "n.h": "#define N 1\n",
    "n.c": '#include "n.h"\nint n(void) { return N; }\n',
    "main.c": "#include <stdio.h>\nint n(void);\n"
    'int main(void) { printf("%d\\n", n()); return n() > 5; }\n',
}


@repos
@on_this_machine
def test_a_makefile_that_forgets_its_headers(server, sandbox):
    files = C | {"Makefile": "tiny: main.o n.o\n\tcc -o tiny main.o n.o\n"}
    edits = "make", "echo '#define N 2' > n.h", "cp /bin/true tiny; echo > n.o", "rm n.c"
    found, said = scores(server, task_of(files, score="./tiny"), *edits, sandbox=sandbox)
    assert (found, said[0]) == ([1, 1, 2, 2, None], "make: 'tiny' is up to date.")


@repos
@on_this_machine
def test_cmake_builds_incrementally_and_each_copy_loads_its_own_library(server, sandbox):
    lists = """cmake_minimum_required(VERSION 3.10)\nproject(tiny C)\nenable_testing()
        add_library(n SHARED n.c)\nadd_executable(tiny main.c)\ntarget_link_libraries(tiny n)
        add_test(NAME small COMMAND tiny)"""
    task = task_of(C | {"CMakeLists.txt": lists}, test="ctest --test-dir out", score="./out/tiny")
    first = "sed -i 's/ N;/ N + 2;/' n.c; cmake --build out | grep -c Building"
    found, said = scores(server, task, first, "./out/tiny; sed -i s/2/7/ n.c", sandbox=sandbox)
    assert (found, said) == ([1, 3, None], ["1", "3"])


@repos
@pytest.mark.parametrize("setup", [None, "make"])
def test_new_flags_in_a_makefile_rebuild_what_the_setup_compiled_too(server, setup):
    rules = "CFLAGS = -DN=1\ntiny: main.o n.o\n\tcc -o tiny main.o n.o\n"
    task = task_of(
        C | {"n.h": "", "Makefile": rules},
        score="./tiny",
        setup=setup,
        editable=["Makefile", "n.c"],
    )
    edits = "sed -i s/=1/=3/ Makefile", "sed -i s/-DN=3/--nonsense/ Makefile"
    assert scores(server, task, *edits)[0] == [1, 3, None]


@repos
def test_a_program_that_only_the_setup_compiles_is_refused_with_the_cure(server):
    command = "cc -o tiny main.c n.c"
    with pytest.raises(SetupError, match=r"compiled tiny from editable sources.*as `build`"):
        server.run(task_of(C, setup=command, score="./tiny"), max_steps=1)
    cured = pt.Task.from_repo("solver", instruction="x", build=command, score="./tiny")
    assert scores(server, cured, "sed -i 's/ N;/ 4;/' n.c")[0] == [1, 4]


@repos
def test_cmake_finds_a_source_that_is_new(server):
    lists = "project(tiny C)\nfile(GLOB all *.c)\nadd_executable(tiny ${all})"
    task = task_of(
        C | {"CMakeLists.txt": f"cmake_minimum_required(VERSION 3.10)\n{lists}"}, score="./out/tiny"
    )
    edits = "mv n.c m.c; sed -i s/1/2/ n.h", "echo '(' > more.c"
    assert scores(server, task, *edits)[0] == [1, 2, None]


@repos
@pytest.mark.parametrize("script", ["build", "prepare"])
def test_what_node_built_from_a_deleted_source_goes_too(server, script):
    package = {"scripts": {script: "mkdir -p dist && cp src/* dist"}}
    files = {
        "package.json": json.dumps(package),
        "src/a.js": "require('./b')",
        "src/b.js": "console.log(1)",
    }
    edits = "sed -i s/1/2/ src/b.js", "rm src/b.js"
    assert scores(server, task_of(files, score="node dist/a.js"), *edits)[0] == [1, 2, None]


@pytest.mark.container
def test_a_container_runs_setup_and_build_and_names_an_image_for_a_missing_toolchain(server):
    given = {"setup": "echo 10 > ~/weight", "build": "cp n built", "editable": "n"}
    task = task_of({"n": "1"}, score="echo $(($(cat built) * $(cat ~/weight)))", **given)
    assert scores(server, task, "echo 2 > n", sandbox="container")[0] == [10, 20]
    node = pt.Task.from_repo("solver", instruction="x", test="node n", image=IMAGE, editable="n")
    with pytest.raises(SetupError, match=r'needs node.* such as image="node:22"'):
        pt.verify(node, "solver")


def test_tox_as_the_test_command_is_refused_with_the_cure(server):
    with pytest.raises(SetupError, match="Give the command that it runs"):
        server.run(task_of({"a.py": "", "tox.ini": ""}, test="tox -e py"), max_steps=1)


@repos
def test_c_that_cython_writes_in_the_setup_must_come_from_the_build(server):
    files = EXTENSION | {"_tiny.pyx": "N = 1", "requirements.txt": "cython"}
    files["setup.py"] = files["setup.py"].replace("'fast.c'], optional=True", "'made.c']")
    cython = "cython _tiny.pyx -o made.c"
    with pytest.raises(SetupError, match=r"compiled made\.c from editable sources.*as `build`"):
        server.run(task_of(files, setup=cython, score=PRINT_N), max_steps=1)
    given = {"setup": cython, "build": cython, "score": PRINT_N, "editable": "_tiny.pyx"}
    cured = pt.Task.from_repo("solver", instruction="x", **given)
    assert scores(server, cured, "echo 'N = 2' > _tiny.pyx")[0] == [1, 2]


def test_a_failing_setup_names_its_cures_as_settings():
    with pytest.raises(SetupError) as refusal:
        task_of({"n": "1"}, setup="exit 3", score="echo 1").prepared("auto")
    assert {Setting("setup"), Setting("build")} <= set(Message(refusal.value).parts)


def test_a_note_keeps_its_settings_through_the_cache_and_a_pickle():
    task = task_of({"a.py": "", "tox.ini": ""}, score="echo 1 || tox").prepared("auto")
    cure = pickle.loads(pickle.dumps(task)).on_refusal()
    assert {Setting("test", "pytest tests"), Setting("score")} <= set(cure.parts)
