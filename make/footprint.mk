# The two no_std crates on other CPUs.

.PHONY: lint-footprint

lint: lint-footprint
lint-footprint:
	$(call require,shellcheck)
	shellcheck scripts/cross-cargo
