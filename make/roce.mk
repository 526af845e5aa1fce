# RoCE v2 against Linux's Soft-RoCE in a guest, and its speed.

PACKAGES += mypy python3-scapy

.PHONY: test-roce bench-roce lint-roce

# CASES names some of those in tests/roce/linux.rs, with commas between them.
test-roce: bare-metal
	$(call require,qemu-system-x86_64 tshark scapy3)
	$(MAKE) programs
	RPING=$(TARGET_DIR)/debug/examples/rping NVME_IMAGE=$(dir $(BARE_METAL))nvme CASES="$(CASES)" \
		$(CARGO) test $(SHARED) --test roce-linux -- --nocapture

bench: bench-roce
bench-roce:
	$(call require,valgrind)
	$(CARGO) bench --locked -p stack-tests --bench roce

lint: lint-roce
lint-roce:
	$(call require,shellcheck mypy)
	shellcheck tests/guest/image/init-roce
	mypy --strict --cache-dir $(TARGET_DIR)/mypy tests/roce/icrc.py
