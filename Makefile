# `make up FLAGS='--listen 0.0.0.0'` passes flags to `paddock up`.
FLAGS ?=
VMM ?= standin
# For each fuzz target.
SECONDS ?= 20
# For the soak.
STEPS ?= 600
SEED ?= 1
# Groups of benchmarks. All by default.
ONLY ?=

CARGO_DIR := $(or $(CARGO_HOME),$(HOME)/.cargo)
PADDOCK := $(or $(CARGO_INSTALL_ROOT),$(CARGO_DIR))/bin/paddock
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/debug
# The testbed makes namespaces, which takes root. Building does not.
AS_ROOT := $(if $(filter 0,$(shell id -u)),env,sudo --preserve-env=PATH,HOME,INSTALLED,TEST_PATIENCE,SOAK_STEPS,SOAK_SEED env)
CARGO_TEST := MAKEFLAGS= CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(AS_ROOT)' cargo test --locked --workspace
TEST_PACKAGES := ansible-core build-essential chromium curl dnsmasq-base docker-registry flake8 musl-tools \
	nftables nginx-light openssl postgresql procps python3 python3-botocore python3-grpcio python3-paramiko \
	python3-venv python3-websockets rsync shellcheck skopeo tinyproxy-bin
# Unless there is one from elsewhere.
NPM := $(if $(shell command -v npm),,npm)
NODE_TOOLS := tests/tools/node_modules/.bin
SHELL_SCRIPTS = $(shell git ls-files '*.sh' .ci/run scripts tests/enter packaging/postinst packaging/prerm)

.PHONY: up down bench save-release package soak test test-full test-long test-install fuzz lint testbed testbed-down queries openapi test-tools test-build \
	firecracker-tier other-tests

up:
	@scripts/install-packages build-essential $(NPM)
	cargo install --locked --force --path cli
	$(PADDOCK) up $(FLAGS)

down:
	@if [ -x $(PADDOCK) ]; then $(PADDOCK) down; else echo "Paddock is not installed."; fi

package:
	@scripts/install-packages build-essential $(NPM)
	cargo build --locked --release
	$(TARGET)/release/paddock package $(TARGET)

# The tiers run side by side, because each spends much of its time waiting.
test: lint test-build
	$(MAKE) --jobs 2 --keep-going --no-print-directory firecracker-tier other-tests

firecracker-tier:
	$(CARGO_TEST) --test firecracker
	$(AS_ROOT) $(BUILT)/examples/testbed down test-firecracker

other-tests:
	$(CARGO_TEST) --no-fail-fast

test-full: test test-long soak fuzz test-install

soak: test-build
	SOAK_STEPS=$(STEPS) SOAK_SEED=$(SEED) $(CARGO_TEST) --test standin soak:: -- --nocapture

bench:
	@scripts/install-packages $(TEST_PACKAGES) $(NPM) libnginx-mod-stream mitmproxy openssh-server wrk
	cargo build --locked --release --workspace --bins --examples
	env -u DATABASE_URL $(TARGET)/release/paddock up --prepare-only --dir $(BUILT)/prepare
	@$(AS_ROOT) $(TARGET)/release/examples/bench $(ONLY)

fuzz: test-tools
	scripts/fuzz $(SECONDS)

# The Compose case runs alone: Docker gives a TLS handshake 10 s, which an emulated VM on busy cores can miss.
test-long: test-build
	env -u DATABASE_URL $(BUILT)/paddock up --prepare-only --with-dev --dir $(BUILT)/prepare
	python3 tests/full/mirror_agents.py $(TARGET)/tmp/npm
	@scripts/install-packages pebble
	test -x $(TARGET)/seaweedfs/bin/weed || micromamba create -qy -p $(abspath $(TARGET))/seaweedfs -c conda-forge seaweedfs=4.18
	$(CARGO_TEST) --test full -- --skip dev::compose
	$(CARGO_TEST) --test full dev::compose
	$(CARGO_TEST) --test firecracker -- --ignored
	$(AS_ROOT) $(BUILT)/examples/testbed down test-firecracker

# Dependencies are kept between runs, but not our own crates: Cargo does not notice that they have
# changed when they come from git. It also keeps a checkout of its own, which must be gone as well.
test-install: test-build
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	git clone -q . "$$scratch/paddock-source"; \
	rm -rf $(TARGET)/install/release/.fingerprint/paddock-*; \
	cargo install --locked --git "file://$$scratch/paddock-source" --root "$$scratch" \
		--target-dir $(TARGET)/install; \
	rm -rf "$$scratch/paddock-source" $(CARGO_DIR)/git/*/paddock-source-*; \
	INSTALLED="$$scratch/bin" $(CARGO_TEST) --test install

lint: test-tools
	cargo fmt --all --check
	shellcheck $(SHELL_SCRIPTS)
	flake8 --max-line-length 120 --extend-exclude node_modules tests
	$(NODE_TOOLS)/eslint --config tests/tools/eslint.config.js --max-warnings 0 $(shell git ls-files '*.js')
	$(NODE_TOOLS)/tsc --project tests/tools
	PATH="$(abspath $(TARGET))/venvs/ansible/bin:$$PATH" ansible-lint --offline --strict --profile production ansible
	scripts/check-queries

testbed: test-build
	$(AS_ROOT) $(BUILT)/examples/testbed up $(VMM)

testbed-down:
	@if [ -x $(BUILT)/examples/testbed ]; then $(AS_ROOT) $(BUILT)/examples/testbed down; fi

# Once for each release. What it saves is never changed afterwards.
save-release: test-build
	@test -n "$(VERSION)" || { echo "Give VERSION, such as VERSION=0.2.0" >&2; exit 1; }
	$(AS_ROOT) $(BUILT)/examples/testbed save-release tests/releases/$(VERSION)

queries: test-tools
	scripts/check-queries --write

openapi:
	cargo run --locked --quiet -- serve --openapi >docs/openapi.json.new
	mv docs/openapi.json.new docs/openapi.json

test-tools:
	@scripts/install-packages $(TEST_PACKAGES) $(NPM)
	@scripts/install-test-tools $(abspath $(TARGET))/venvs
	@{ cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add clippy rustfmt

# The testbed has no route out, so all that it needs is fetched first.
test-build: test-tools
	cargo build --locked --workspace --bins --examples
	env -u DATABASE_URL $(BUILT)/paddock up --prepare-only --dir $(BUILT)/prepare
