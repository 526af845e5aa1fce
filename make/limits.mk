# Each stated limit under a cap on memory and time, and hostile text from the fabric.

PACKAGES += graphviz jq libibumad-dev

.PHONY: test-limits

# TESTS picks tests by name. One runs at a time, since each may take its whole cap.
test-limits:
	$(call require,cc dot jq opensm)
	$(MAKE) programs
	HCA_SIM=$(TARGET_DIR)/debug/hca-sim $(CARGO) test $(SHARED) \
		--test limits -- --test-threads=1 $(TESTS)
