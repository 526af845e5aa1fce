# hca-umad, its examples and `discover --device`, on Linux's own MAD layer and on a simulated host.

.PHONY: test-umad

# With SAMPLES, as for `interop`, the large fabric is a real cluster's.
test-umad:
	$(call require,qemu-system-x86_64 opensm)
	$(MAKE) programs
	HCA_SIM=$(TARGET_DIR)/debug/hca-sim $(if $(SAMPLES),SAMPLES=$(abspath $(SAMPLES))) \
		$(CARGO) test $(SHARED) --test umad -- --test-threads=1 $(TESTS)
