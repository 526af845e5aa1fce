# Long runs that look for bugs.

PACKAGES += g++

.PHONY: soak fuzz fuzzer

# SOAK has the options: --seconds N, --seed N, --runs N and --trace.
soak:
	$(CARGO) run --locked --profile checked -p stack-tests --bin soak -- $(SOAK)

FUZZ ?= mads rmpp cm topology state scenario ibsim link wire qemu umad soft roce lying-card lying-driver
FUZZ_SECONDS ?= 600
FUZZ_DIR := $(TARGET_DIR)/fuzz
HOST = $(shell rustc --print host-tuple)
FUZZER = $(FUZZ_DIR)/$(HOST)/checked/fuzz
# What cargo-fuzz passes when it is asked for no sanitizer, which works on stable Rust. Naming the
# target keeps the flags from build scripts.
COVERAGE := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-, \
	level=4 inline-8bit-counters pc-table trace-compares)

fuzzer:
	$(call require,g++)
	RUSTFLAGS="$(COVERAGE)" $(CARGO) build --locked --profile checked --target $(HOST) \
		--target-dir $(FUZZ_DIR) -p fuzz --features libfuzzer-sys

# Each target keeps its corpus, and a failing input is saved beside that. The link's server
# complains of every client, so its messages are silenced.
fuzz: $(addprefix fuzz-,$(FUZZ))
fuzz-%: fuzzer
	mkdir -p $(FUZZ_DIR)/$*
	FUZZ_TARGET=$* $(FUZZER) -max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 -print_funcs=0 \
		-print_final_stats=1 -artifact_prefix=$(FUZZ_DIR)/$*- $(FUZZ_DIR)/$* \
		$(if $(filter link wire qemu,$*),-close_fd_mask=2) $(if $(filter topology,$*),hca-sim/tests/topology/fixtures) \
		$(wildcard tests/fuzz/seeds/$*)
