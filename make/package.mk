# What a user gets: the packages, the installed program, and the oldest Rust and dependencies.

.PHONY: test-package test-msrv test-lowest-versions lint-package

test-package:
	$(call require,git ibhosts opensm rping)
	scripts/test-package

# Clippy, in `make lint`, finds library calls that are too new. Only that compiler finds syntax.
test-msrv:
	scripts/msrv-cargo check --locked --target-dir $(TARGET_DIR)/msrv \
		-p mad-core -p hca-mthca -p hca-soft -p hca-sim -p hca-sim-cli -p embed-services -p minimal-driver

test-lowest-versions:
	scripts/test-lowest-versions $(TARGET_DIR)/lowest-versions

lint: lint-package
lint-package:
	$(call require,shellcheck)
	shellcheck scripts/msrv-cargo scripts/test-package scripts/test-lowest-versions
