# The simulator against ibsim, the driver against Linux's, and how costs grow with size. Each prints
# its targets and fails on none.

PACKAGES += ibsim-utils libumad2sim0

.PHONY: bench-ibsim bench-mmio bench-subnet bench-growth

bench: bench-ibsim bench-mmio bench-subnet bench-growth

# PART is `trips`, `fabric`, `walks` or `idle`, for only those rows.
bench-ibsim:
	$(call require,cc ibsim ibsim-run ibnetdiscover)
	$(CARGO) build --locked --release -p hca-sim-cli
	HCA_SIM=$(TARGET_DIR)/release/hca-sim $(CARGO) bench --locked -p stack-tests --bench ibsim -- $(PART)

bench-mmio:
	$(call require,qemu-system-x86_64)
	$(CARGO) build --locked --release -p hca-sim-cli
	HCA_SIM=$(TARGET_DIR)/release/hca-sim $(CARGO) bench --locked -p stack-tests --features guest --bench mmio

bench-subnet:
	$(CARGO) bench --locked -p stack-tests --bench subnet

bench-growth:
	$(call require,valgrind)
	$(CARGO) bench --locked -p stack-tests --bench growth
