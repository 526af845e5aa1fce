# Unmodified RDMA programs on simulated hosts.

PACKAGES += ibverbs-providers ibverbs-utils iproute2 libfabric-bin libibverbs-dev libopenmpi-dev openmpi-bin perftest \
	prometheus-node-exporter python3-pyverbs rdmacm-utils ucx-utils

# Where a plain user can read it, which the build directory may not be.
NEWEST_RDMA_CORE ?= /var/tmp/hca-sim-rdma-core-$(shell id -u)

.PHONY: test-verbs bench-verbs

# One test at a time, since the programs listen on fixed TCP ports and spin. TESTS picks tests by name.
test-verbs: $(NEWEST_RDMA_CORE)/bin/rping
	$(call require,cc fi_pingpong ib_write_bw ibv_devinfo mpicc opensm prometheus-node-exporter rping ss tshark ucx_perftest)
	$(MAKE) programs
	HCA_SIM=$(TARGET_DIR)/debug/hca-sim NEWEST_RDMA_CORE=$(NEWEST_RDMA_CORE) \
		$(CARGO) test $(SHARED) --test verbs -- --test-threads=1 $(TESTS)

$(NEWEST_RDMA_CORE)/bin/rping:
	@command -v micromamba >/dev/null || { echo "micromamba is missing; it installs conda-forge's rdma-core" >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(NEWEST_RDMA_CORE) --channel conda-forge rdma-core

bench: bench-verbs
bench-verbs:
	$(call require,ib_write_bw ibv_rc_pingpong)
	$(CARGO) build --locked --release -p hca-sim-cli
	HCA_SIM=$(TARGET_DIR)/release/hca-sim $(CARGO) bench --locked -p stack-tests --bench verbs
