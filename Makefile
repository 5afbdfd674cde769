PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(PYTHON_VERSION) || echo python3)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

is_target_python = $(1) -V 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.'
# Installs packages into .venv/TARGET.
from_conda_forge = { conda=$$(command -v micromamba || command -v mamba || command -v conda) \
	&& "$$conda" create --yes --quiet --prefix .venv/$@ --override-channels --channel conda-forge $(1); }

.PHONY: run test test-unit bench browse lint constraints mongodb line-servers browser

run: .venv/installed
	"$(BIN)/dvc" repro
	@echo
	@echo "Report:    reports/index.html"
	@echo "Figures:   reports/metrics.json"
	@echo "Model:     models/champion.onnx"
	@echo "Registry:  .venv/bin/sortline registry list"

test: lint mongodb line-servers browser
	"$(BIN)/pytest" -n 2 --dist worksteal

test-unit: .venv/installed
	"$(BIN)/pytest" -n 2 --dist worksteal -m "not integration and not slow"

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

# DATA holds the sets and splits that docs/benchmarks.md names.
bench: .venv/installed
	"$(BIN)/python" -m benchmarks speed yolo-baseline "$(DATA)" --work .sortline/bench $(BENCH)

browse: mongodb
	"$(BIN)/sortline" browse

# Pins the newest releases that resolve together, beside dvc[s3].
constraints: .venv/pyvenv.cfg
	"$(BIN)/pip" install --quiet uv
	echo 'dvc[s3]' | "$(BIN)/uv" pip compile pyproject.toml - --all-extras --upgrade --quiet \
		--python-version $(PYTHON_VERSION) --no-annotate --no-header --output-file constraints.txt

# An environment of another Python, or one without pip, is replaced.
ifneq ($(shell [ -x "$(BIN)/pip" ] && $(call is_target_python,"$(BIN)/python") && echo usable),usable)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	@$(call is_target_python,"$(PYTHON)") || { \
		echo "Sortline needs Python $(PYTHON_VERSION), and $(PYTHON) is not that version." \
			"Install it from python.org, or with \`uv python install $(PYTHON_VERSION)\`, so that" \
			"python$(PYTHON_VERSION) is on PATH. Or run \`make PYTHON=/path/to/python\`." >&2; exit 1; }
	"$(PYTHON)" -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	@echo "Installing about 370 packages (8 GB) into .venv. This takes 3 to 7 minutes."
	"$(BIN)/pip" install --constraint constraints.txt --editable ".[dev]"
	touch $@

# FiftyOne brings its own MongoDB where it can.
mongodb: .venv/installed
	@"$(BIN)/python" -c "from sortline.browse.database import find_mongod; exit(not find_mongod())" \
	|| [ -n "$$FIFTYONE_DATABASE_URI" ] \
	|| $(call from_conda_forge,mongodb) \
	|| echo "Browsing needs MongoDB: install micromamba and run this again, or put mongod on PATH."

# The MQTT broker and the RTSP server that the tests of `watch` start.
line-servers: .venv/installed
	@[ -x .venv/$@/bin/mediamtx ] \
	|| { command -v mosquitto && command -v mediamtx; } >/dev/null \
	|| $(call from_conda_forge,mosquitto mediamtx) \
	|| echo "Some tests need mosquitto and mediamtx: install micromamba and run this again, or put them on PATH."

browser: .venv/installed
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq --yes chromium >/dev/null; } \
	|| "$(BIN)/playwright" install chromium \
	|| echo "The browser tests need Chromium: install it and run this again."
