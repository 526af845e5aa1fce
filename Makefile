# `make test` needs only Rust, cc and make. `make deps` installs what the other targets need.

CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
PACKAGES := binutils gcc infiniband-diags libibumad-dev linux-source-6.12 opensm prometheus-node-exporter shellcheck tshark valgrind

# Fails with what to do unless each named program is on the path.
require = @for tool in $(1); do PATH="$$PATH:/usr/sbin" command -v $$tool >/dev/null || \
	{ echo "$$tool is missing; \`make deps\` installs it" >&2; exit 1; }; done

# The crates and features of every test target, so that they share one build with `make test`.
SHARED := --locked --workspace --features stack-tests/interop,stack-tests/limits,stack-tests/roce
INTEROP := HCA_SIM=$(TARGET_DIR)/release/hca-sim $(CARGO) test $(SHARED)

.PHONY: test lint deps programs interop bench bench-dispatcher

test:
	$(CARGO) test --locked --workspace

lint:
	$(call require,shellcheck)
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --workspace --no-deps
	shellcheck .ci/run

deps:
	apt-get update
	DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(PACKAGES)

programs:
	$(CARGO) build $(SHARED) --bins --examples

# SAMPLES names a folder with real dumps in topologies/ and captures/infiniband.pcap.
# The tools run one test at a time, since their timeouts follow the wall clock.
interop:
	$(call require,tshark opensm ibnetdiscover prometheus-node-exporter)
	$(CARGO) build --locked --release -p hca-sim-cli
	$(CARGO) build --locked --release -p minimal-driver --example wire
	$(INTEROP) --test interop
	$(INTEROP) --test tools --test sa-client -- --test-threads=1
ifdef SAMPLES
	SAMPLES=$(abspath $(SAMPLES)) $(INTEROP) --test samples
	SAMPLES=$(abspath $(SAMPLES)) $(INTEROP) --test tools-samples -- --test-threads=1
endif

bench: bench-dispatcher
bench-dispatcher:
	$(call require,valgrind)
	$(CARGO) bench --locked -p stack-tests --bench dispatcher

include $(wildcard make/*.mk)
