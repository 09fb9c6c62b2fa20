PYTHON ?= python3
BIN := .venv/bin
MODEL ?= tiny

.PHONY: setup bubblewrap demo lab export lint drift notebooks test test-docs test-browser test-chaos test-tasks \
    test-audit test-repos test-landlock test-container test-formats test-ray test-agents test-downloads study \
    model-study bytecode test-slow types pytest

setup: .venv/installed bubblewrap

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing parallel_teams, its development tools and llama.cpp into .venv"
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,local,tasks,ray,agents]'
	@# pip would compile on one core. A few packages ship files that are not meant to compile.
	@$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests?/' .venv/lib || true
	@touch $@ .venv/demo-installed

.venv/demo-installed: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing what the demo needs into .venv"
	@$(BIN)/python scripts/demo-requirements.py > .venv/demo-requirements.txt
	$(BIN)/pip install --quiet --no-compile --requirement .venv/demo-requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

# Where it would take sudo, agents get the Landlock sandbox instead.
bubblewrap:
	@[ "$$(id -u)" != 0 ] || scripts/install-program bwrap bubblewrap "the agents' sandbox"

demo: .venv/demo-installed bubblewrap
	@$(BIN)/python -c 'from parallel_teams.starter import make_demo; make_demo("runs/demo")'
	@$(BIN)/parallel-teams run runs/demo --model "$$MODEL" --teams 2 --team-size 2 \
	    --max-steps "$$STEPS" --prompts "$$(cat runs/demo/prompts.json)"
demo: export MODEL := $(MODEL)
demo: export STEPS := $(or $(STEPS),2)

lab: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab --allow-root --ServerApp.root_dir=. nbs/lab.ipynb

study: setup
	@mkdir -p runs
	$(BIN)/papermill nbs/experiments/study.ipynb runs/study.ipynb --no-progress-bar --stdout-file -
	$(BIN)/papermill nbs/experiments/tournaments.ipynb runs/tournaments.ipynb --no-progress-bar --stdout-file -
	@# The findings read the package's copy of the data.
	$(MAKE) export
	$(BIN)/papermill nbs/findings.ipynb runs/findings.ipynb --no-progress-bar -r figure docs/study.png

model-study: setup
	@mkdir -p runs
	$(BIN)/papermill nbs/experiments/model_study.ipynb runs/model_study.ipynb --no-progress-bar \
	    --stdout-file - -r model "$$MODEL" $(if $(TASK),-r task "$$TASK") \
	    $(if $(MAX_COST),-p max_cost "$$MAX_COST") $(if $(STEPS),-p steps "$$STEPS") \
	    $(if $(ADVISOR),-r advisor "$$ADVISOR")
model-study: export MODEL := $(MODEL)

# Run this after editing a notebook.
export: .venv/installed
	$(BIN)/ruff format --quiet
	$(BIN)/python scripts/notebooks.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check

types: .venv/installed
	nice $(BIN)/mypy

drift: .venv/installed
	$(BIN)/python scripts/notebooks.py --check

# The tutorial writes into its project folder, so test-docs runs a copy of it.
# Drift goes first, since it copies nbs/ and must not meet the files of a running notebook.
NOTEBOOK_WORKERS := 2
notebooks: setup drift
	$(BIN)/nbdev-test --n-workers $(NOTEBOOK_WORKERS) --skip-file-glob tutorial.ipynb

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
bytecode: .venv/installed
	@$(BIN)/python -m compileall -q -x /bundled/ parallel_teams

# The tests' arrays are small, so more threads only spin. Many tests wait, so there is a spare worker.
# The notebooks run beside them, in one process that pays for the imports once, and mypy in the time that is left.
test test-slow: export OPENBLAS_NUM_THREADS := 1
test: setup lint bytecode
	@$(MAKE) --no-print-directory --jobs=3 NOTEBOOK_WORKERS=1 pytest notebooks types

pytest: setup
	$(BIN)/pytest --quiet -n 3 --dist worksteal

test-slow: setup bytecode
	$(BIN)/pytest --quiet -n 2 --dist worksteal -m slow

test-docs: setup
	$(BIN)/pytest --quiet -m docs

test-browser: setup
	@scripts/install-program chromium chromium "a browser for the lab's tests"
	$(BIN)/pytest --quiet -m browser

test-chaos: setup
	$(BIN)/pytest --quiet -m chaos

test-tasks: setup
	@scripts/install-program g++ g++ "the compiler for the polyomino task"
	$(BIN)/pytest --quiet -n 2 -m tasks

test-audit: setup
	$(BIN)/pytest --quiet -m audit

# Small repositories in each language, whose packages come from the registries.
test-repos: setup
	@scripts/install-toolchains
	$(BIN)/pytest --quiet -n 2 -m repos

# As an ordinary user with no namespaces, on the Landlock of Ubuntu 24.04's first kernel.
test-landlock: setup
	PARALLEL_TEAMS_LANDLOCK_ABI=4 scripts/no-namespaces $(BIN)/pytest --quiet \
	    -m 'not container' tests/sandboxes tests/forum/test_tools.py

# Its settings let Podman run inside a virtual machine or a container.
test-container: export CONTAINERS_CONF := $(CURDIR)/tests/containers.conf
test-container: export PARALLEL_TEAMS_ENGINE := podman
test-container: setup
	@scripts/test-image
	$(BIN)/pytest --quiet -n 2 -m container

test-formats: setup
	scripts/install-lean
	scripts/install-arc
	$(BIN)/pytest --quiet -n 2 -m 'lean or torch or arc'

# A Ray head reaches out to the network on its own, so it gets none.
test-ray: setup
	@scripts/install-program ip iproute2 "to give the tests a network of their own"
	scripts/loopback-only $(BIN)/pytest --quiet -m ray

AGENTS := opencode-ai@1.19.5 @agentclientprotocol/claude-agent-acp@0.117.1 \
    @agentclientprotocol/codex-acp@2.13.0 @google/gemini-cli@0.72.0

test-agents: setup
	@scripts/install-program ip iproute2 "to give the tests a network of their own"
	@scripts/install-program rg ripgrep "for OpenCode's search tools"
	folder=$$(scripts/install-npm $(AGENTS)) && PATH="$$folder:$$PATH" \
	    scripts/loopback-only $(BIN)/pytest --quiet -m agents

# The checks that need a network: a real local model, and installs outside the checkout.
test-downloads: setup
	$(BIN)/pytest --quiet -m 'local_model or install'
