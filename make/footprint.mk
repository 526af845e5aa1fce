# The no_std crates on other CPUs: their tests, their freedom from panics, and their costs.

PACKAGES += gcc-powerpc-linux-gnu libc6-dev-powerpc-cross qemu-user

NO_STD_CRATES := -p mad-core -p hca-mthca -p hca-soft
# These have no compare-and-swap.
NO_CAS_TARGETS := riscv32imc-unknown-none-elf thumbv6m-none-eabi
BARE_TARGETS := x86_64-unknown-none aarch64-unknown-none riscv64gc-unknown-none-elf \
	thumbv7em-none-eabihf $(NO_CAS_TARGETS)
TEST_ON_POWERPC := CARGO_TARGET_POWERPC_UNKNOWN_LINUX_GNU_LINKER=powerpc-linux-gnu-gcc \
	CARGO_TARGET_POWERPC_UNKNOWN_LINUX_GNU_RUNNER="qemu-ppc -L /usr/powerpc-linux-gnu" \
	scripts/cross-cargo powerpc-unknown-linux-gnu test --locked

.PHONY: test-cross test-no-panic size lint-footprint

# The test that is skipped runs the compiler, and none of our code. `make test` has it.
test-cross:
	$(call require,powerpc-linux-gnu-gcc qemu-ppc)
	for target in $(BARE_TARGETS); do \
		scripts/cross-cargo $$target build --locked --release $(NO_STD_CRATES) --features hca-soft/ethernet || exit; done
	scripts/cross-cargo thumbv6m-none-eabi build --locked --release -p mad-core --features async,defmt
	for target in $(NO_CAS_TARGETS); do RUSTFLAGS="--cfg portable_atomic_unsafe_assume_single_core" \
		scripts/cross-cargo $$target build --locked --release -p mad-core --features portable-atomic || exit; done
	$(TEST_ON_POWERPC) $(NO_STD_CRATES) -- --skip do_not_compile
	$(TEST_ON_POWERPC) -p stack-tests --test scenarios -- cm:: sa::

test-no-panic:
	$(CARGO) run --locked -p footprint -- no-panic

size:
	$(CARGO) run --locked -p footprint -- size

lint: lint-footprint
lint-footprint:
	$(call require,shellcheck)
	shellcheck scripts/cross-cargo
	scripts/cross-cargo thumbv7em-none-eabihf clippy --locked -p footprint-image -- -D warnings
