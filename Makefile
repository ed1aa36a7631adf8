# `make up FLAGS='--listen 0.0.0.0'` passes flags to `paddock up`.
FLAGS ?=
VMM ?= standin
# How long each fuzz target runs.
SECONDS ?= 20
# The length and the seed of the soak.
STEPS ?= 600
SEED ?= 1
# Groups of benchmarks, or parts of the names of end-to-end tests. All by default.
ONLY ?=
# Descriptions of Firecracker's API, from its releases.
SPECS ?=

CARGO_DIR := $(or $(CARGO_HOME),$(HOME)/.cargo)
PADDOCK := $(or $(CARGO_INSTALL_ROOT),$(CARGO_DIR))/bin/paddock
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/debug
RELEASE_0_1_0 := ce68a73
FIRST_RELEASE := $(TARGET)/tmp/0.1.0
# The testbed makes namespaces, which takes root. Building does not.
AS_ROOT := $(if $(filter 0,$(shell id -u)),env,sudo --preserve-env=PATH,HOME,INSTALLED,FIRECRACKER_DIR,TEST_PATIENCE,SOAK_STEPS,SOAK_SEED env)
# Clippy is the compiler of our own crates, so one pass both lints and builds them. Every command
# names the whole workspace, since fewer packages would select other features and build again.
LINTING := MAKEFLAGS= RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings \
	CLIPPY_CONF_DIR=$(CURDIR) SQLX_OFFLINE_DIR=$(abspath $(TARGET))/queries
BUILD := $(LINTING) scripts/checked-build
CARGO_TEST := $(LINTING) cargo test --locked --workspace
END_TO_END = CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(AS_ROOT)' $(CARGO_TEST)
# `up` gets namespaces of its own, so that an interrupted image build leaves no mount or process.
PREPARE := $(AS_ROOT) -u DATABASE_URL unshare --pid --fork --kill-child --mount-proc \
	sh -c '"$$0" up --prepare-only --dir /var/tmp/paddock-prepare "$$@"'
SIDE_BY_SIDE := $(MAKE) --jobs 2 --keep-going --no-print-directory
IN_TURN := MAKEFLAGS= $(MAKE) --keep-going --no-print-directory
FULL_PARTS := test-slow test-slow-vms test-dev test-trust test-upgrade test-agents test-agents-asleep test-projects test-first-runs test-saves test-shells test-s3 test-dist test-playbook test-schema soak fuzz test-install
TEST_PACKAGES := ansible-core chromium cppcheck curl dnsmasq-base docker-registry flake8 git-lfs libssh2-1 \
	musl-tools nftables nginx-light openssl procps prometheus python3 python3-botocore python3-grpcio \
	python3-paramiko python3-venv python3-websockets qemu-system-x86 rsync shellcheck skopeo tinyproxy-bin
# Debian's npm is installed only if the machine has no npm from elsewhere.
NPM := $(if $(shell command -v npm),,npm)
NODE_TOOLS := tests/tools/node_modules/.bin
SHELL_SCRIPTS = $(shell git ls-files '*.sh' .ci/run scripts tests/enter packaging/postinst packaging/prerm)

.PHONY: up down client package dist check test test-full $(FULL_PARTS) bench testbed testbed-down save-release queries openapi \
	test-firecracker-api firecracker-tier other-tests standin-tier lint compiler build-tools test-tools test-programs test-build dev-template trust-tools

up:
	@echo "Step 1 of 3: installing a C compiler and npm, if they are missing." >&2
	@scripts/install-packages build-essential $(NPM)
	@echo "Step 2 of 3: compiling Paddock. The first time, that takes 7 to 15 minutes on two cores." >&2
	@scripts/install-paddock
	@echo "Step 3 of 3: building images and starting. The first time, that takes about 3 minutes." >&2
	@$(PADDOCK) up $(FLAGS)

down:
	@if [ -x $(PADDOCK) ]; then $(PADDOCK) down; else echo "Paddock is not installed."; fi

client:
	@scripts/install-packages build-essential
	@echo "Compiling the client. The first time, that takes about 3 minutes on two cores." >&2
	cargo install --locked --force --quiet --path cli --no-default-features --profile client
	@echo "Installed $(PADDOCK). Next, run: paddock login URL" >&2

package: compiler
	@scripts/install-packages python3-venv
	scripts/dist package

dist: compiler
	@scripts/install-packages python3-venv
	scripts/dist

# Cargo does not count the tests of the second build among all targets.
check: build-tools
	cargo fmt --all --check
	$(BUILD) --all-targets
	$(BUILD) --test firecracker --test full --test install
	$(CARGO_TEST) --lib --bins --no-fail-fast

# Two lanes of about the same length. The emulated host and the compiler each keep one core busy.
test: test-build
	@$(SIDE_BY_SIDE) standin-tier $(if $(ONLY),firecracker-tier,other-tests)

firecracker-tier:
	$(END_TO_END) --test firecracker -- $(ONLY)

other-tests:
	@$(IN_TURN) firecracker-tier check lint

# Most of these threads only wait: tests/src/turns.rs decides how many tests work at once.
standin-tier:
	$(END_TO_END) --test standin -- --test-threads 32 $(ONLY)

lint: test-tools
	shellcheck $(SHELL_SCRIPTS)
	cppcheck --quiet --enable=warning,style,portability --library=gnu --error-exitcode=1 $(shell git ls-files '*.c')
	flake8 --max-line-length 120 --extend-exclude node_modules tests
	$(NODE_TOOLS)/eslint --config tests/tools/eslint.config.js --max-warnings 0 $(shell git ls-files '*.js')
	promtool check rules --lint-fatal packaging/alerts.yml
	promtool test rules tests/tools/alerts.test.yml
	$(NODE_TOOLS)/tsc --project tests/tools
	$(TARGET)/venvs/clients/bin/openapi-spec-validator docs/openapi.json
	PATH="$(abspath $(TARGET))/venvs/ansible/bin:$$PATH" ansible-lint --offline --strict --profile production ansible

# One part at a time, so that no part starves another.
test-full:
	@$(IN_TURN) test $(FULL_PARTS)

test-slow: test-build
	$(END_TO_END) --test standin -- --ignored --skip soak::

test-slow-vms: test-build
	$(END_TO_END) --test firecracker -- --ignored

# Docker gives a TLS handshake 10 s, which an emulated VM beside another test can miss.
test-dev: dev-template
	$(END_TO_END) --test full -- dev:: gigabyte:: --test-threads 1

test-trust: trust-tools
	$(END_TO_END) --test full -- tools:: containers:: --test-threads 1

test-upgrade: trust-tools $(FIRST_RELEASE)
	$(PREPARE) $(FIRST_RELEASE)/paddock
	$(END_TO_END) --test full -- old_host:: old_agent:: --test-threads 1

trust-tools: dev-template
	@scripts/install-packages dpkg-dev
	$(AS_ROOT) sh tests/full/mirror_tools.sh $(TARGET)/tmp/tools

# The programs of 0.1.0. Its hosts outlast its servers, and its guest agent lives on in snapshots.
# The benchmarks compare with an optimised build of them.
$(FIRST_RELEASE): PROFILE := dev
$(FIRST_RELEASE)-optimised: PROFILE := release
$(FIRST_RELEASE) $(FIRST_RELEASE)-optimised: | compiler
	rm -rf $@.source && mkdir -p $@.source/programs
	git archive $(RELEASE_0_1_0) | tar -xC $@.source
	cd $@.source && SQLX_OFFLINE=true cargo build --locked --profile $(PROFILE) --workspace --target-dir target --bins --example testbed
	cd $@.source/target/$(PROFILE:dev=debug) && cp --parents paddock paddock-guest examples/testbed ../../programs
	mv $@.source/programs $@ && rm -rf $@.source

test-agents: dev-template
	python3 tests/full/mirror_agents.py $(TARGET)/tmp/npm
	scripts/install-test-tools $(abspath $(TARGET))/venvs $(abspath tests/full/litellm.txt)
	$(END_TO_END) --test full -- $(or $(ONLY),agents::)

test-agents-asleep: dev-template
	python3 tests/full/mirror_agents.py $(TARGET)/tmp/npm
	$(END_TO_END) --test full -- --ignored agents::

test-projects: dev-template
	sh tests/full/mirror_projects.sh $(abspath $(TARGET))/tmp/projects
	$(END_TO_END) --test full projects::

test-first-runs: dev-template
	@scripts/install-packages mitmproxy
	sh tests/full/mirror_first_runs.sh $(abspath $(TARGET))/tmp/first-runs
	$(END_TO_END) --test full first_runs::

test-saves: build-tools
	$(BUILD) --all-targets
	SAVE_SEEDS=500 $(CARGO_TEST) --lib steps::save

# A user's script runs under the bash of the image, which may be older than this machine's.
test-shells: build-tools
	$(BUILD) --all-targets
	set -e; for version in 5.0 5.1; do \
		shell=$(abspath $(TARGET))/bash-$$version; \
		test -x $$shell/bin/bash || micromamba create -qy -p $$shell -c conda-forge bash=$$version; \
		PATH="$$shell/bin:$$PATH" $(CARGO_TEST) --lib shell::; \
	done

test-s3: test-build
	test -x $(TARGET)/seaweedfs/bin/weed || micromamba create -qy -p $(abspath $(TARGET))/seaweedfs -c conda-forge seaweedfs=4.18
	$(END_TO_END) --test full -- fleet:: --test-threads 1

test-dist: dist
	@scripts/install-packages debootstrap libc6-arm64-cross libgcc-s1-arm64-cross mmdebstrap qemu-user
	$(AS_ROOT) unshare --pid --fork --kill-child --mount-proc sh tests/full/distributions.sh \
		$(abspath $(TARGET))/dist $(abspath $(TARGET))/tmp/distributions $(ONLY)

# Each test has an emulated machine, which keeps a core busy.
test-playbook: test-build dist $(FIRST_RELEASE)
	@scripts/install-packages dpkg-dev pebble
	$(END_TO_END) --test full -- playbook:: --test-threads 2

test-firecracker-api: test-programs
	@scripts/install-packages python3-jsonschema python3-yaml
	/usr/bin/python3 tests/full/firecracker_api.py $(BUILT)/examples/testbed $(SPECS)

test-schema: test-build
	$(END_TO_END) --test full schema::

soak: test-build
	SOAK_STEPS=$(STEPS) SOAK_SEED=$(SEED) $(END_TO_END) --test standin soak:: -- --ignored --nocapture

fuzz: compiler
	scripts/fuzz $(SECONDS)

# Dependencies are kept between runs, but not our own crates: Cargo does not notice that they have
# changed when they come from git. It also keeps a checkout of its own, which must be gone as well.
test-install: test-build
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	git clone -q . "$$scratch/paddock-source"; \
	rm -rf $(TARGET)/install/release/.fingerprint/paddock-*; \
	cargo install --locked --git "file://$$scratch/paddock-source" --root "$$scratch" \
		--target-dir $(TARGET)/install; \
	rm -rf "$$scratch/paddock-source" $(CARGO_DIR)/git/*/paddock-source-*; \
	INSTALLED="$$scratch/bin" $(END_TO_END) --test install

bench: compiler $(FIRST_RELEASE)-optimised
	@scripts/install-packages $(TEST_PACKAGES) libnginx-mod-stream mitmproxy openssh-server wrk
	cargo build --locked --release --workspace --bins --example bench --example testbed
	$(PREPARE) $(TARGET)/release/paddock --with-dev
	$(PREPARE) $(FIRST_RELEASE)-optimised/paddock
	@$(AS_ROOT) $(TARGET)/release/examples/bench $(ONLY)

testbed: test-build
	$(AS_ROOT) $(BUILT)/examples/testbed up $(VMM)

testbed-down:
	@if [ -x $(BUILT)/examples/testbed ]; then $(AS_ROOT) $(BUILT)/examples/testbed down; fi

# Run once for each release. The saved files are never changed afterwards.
save-release: test-build
	@test -n "$(VERSION)" || { echo "Give VERSION, such as VERSION=0.2.0" >&2; exit 1; }
	$(AS_ROOT) $(BUILT)/examples/testbed save-release tests/releases/$(VERSION)
	$(BUILT)/examples/testbed names >tests/names/$(VERSION).txt

queries: build-tools
	SAVE_QUERIES=yes $(BUILD) --bins --example testbed

openapi: test-programs
	$(BUILT)/paddock serve --openapi >docs/openapi.json.new
	mv docs/openapi.json.new docs/openapi.json

compiler:
	@scripts/install-packages build-essential $(NPM)

build-tools: compiler
	@scripts/install-packages git-lfs postgresql
	@{ cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add clippy rustfmt

test-tools: build-tools
	@scripts/install-packages $(TEST_PACKAGES)
	@scripts/install-test-tools $(abspath $(TARGET))/venvs
	@scripts/install-from-conda gitea=1.25.5 $(abspath $(TARGET))/gitea
	@scripts/install-from-conda cosign=3.0.4 $(abspath $(TARGET))/cosign

test-programs: build-tools
	$(BUILD) --bins --example testbed --test firecracker --test standin

# The testbed has no route out, so all that it needs is fetched first.
test-build:
	@$(SIDE_BY_SIDE) test-tools test-programs
	$(PREPARE) $(BUILT)/paddock
	@$(AS_ROOT) scripts/install-stock-debian >/dev/null

dev-template: test-build
	$(PREPARE) $(BUILT)/paddock --with-dev
