# Linux's own InfiniBand stack, in QEMU, on the card model.

PACKAGES += cpio ibverbs-providers ibverbs-utils iproute2 kmod librdmacm-dev qemu-system-x86 rdmacm-utils xz-utils

.PHONY: test-guest guest-shell lint-guest

# One test at a time, since the guests' timeouts follow the wall clock.
test-guest:
	$(call require,qemu-system-x86_64 opensm)
	$(MAKE) programs
	HCA_SIM=$(TARGET_DIR)/debug/hca-sim \
		$(CARGO) test $(SHARED) --test guest -- --test-threads=1 $(TESTS)

guest-shell:
	$(call require,qemu-system-x86_64 opensm)
	$(CARGO) build --locked -p hca-sim-cli
	@HCA_SIM=$(TARGET_DIR)/debug/hca-sim scripts/guest-shell

lint: lint-guest
lint-guest:
	$(call require,shellcheck)
	shellcheck scripts/guest-* tests/guest/image/init
