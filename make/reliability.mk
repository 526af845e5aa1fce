# Long runs that look for bugs.

.PHONY: soak

# SOAK has the options: --seconds N, --seed N, --runs N and --trace.
soak:
	$(CARGO) run --locked --profile checked -p stack-tests --bin soak -- $(SOAK)
