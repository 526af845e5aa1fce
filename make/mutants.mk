# cargo-mutants on the port, the CM and the transport. It takes hours, so CI does not run it.

.PHONY: mutants

# FILES chooses among these, and MUTANTS has more options for cargo-mutants.
PORT_SOURCES := $(wildcard mad-core/src/port/*.rs mad-core/src/port/*/*.rs)
CM_SOURCES := $(wildcard mad-core/src/cm/*.rs mad-core/src/cm/*/*.rs)
TRANSPORT_SOURCES := $(wildcard hca-soft/src/transport/*.rs)
MUTABLE := $(PORT_SOURCES) $(CM_SOURCES) $(TRANSPORT_SOURCES)
MUTATED = $(or $(FILES),$(MUTABLE))
NOT_MUTABLE = $(filter-out $(MUTABLE),$(MUTATED))

# Takes a name for the results, the sources, and their tests. The cap on memory, 8 GiB, stops a
# mutant that allocates as it loops. Statuses 2 and 3 only say that some were missed or timed out.
mutate = $(if $(filter $(2),$(MUTATED)),mkdir -p $(TARGET_DIR)/mutants/$(1) && ulimit -v 8388608 && \
	{ $(CARGO) mutants --package $(firstword $(subst /, ,$(2))) --output $(TARGET_DIR)/mutants/$(1) \
		$(addprefix --file ,$(filter $(2),$(MUTATED))) $(MUTANTS) $(3) || test $$? = 2 -o $$? = 3; })

mutants:
	$(if $(NOT_MUTABLE),$(error FILES must name sources in mad-core/src/port, mad-core/src/cm or hca-soft/src/transport, not $(NOT_MUTABLE)))
	@$(CARGO) mutants --version >/dev/null 2>&1 || \
		{ echo "cargo-mutants is missing; \`cargo install --locked cargo-mutants\` installs it" >&2; exit 1; }
	$(call mutate,port,$(PORT_SOURCES),-C--lib -C--test=dispatcher)
	$(call mutate,cm,$(CM_SOURCES),-C--lib -C--package=stack-tests -C--test=scenarios -- -- cm::)
	$(call mutate,transport,$(TRANSPORT_SOURCES),-C--test=transport -C--package=stack-tests -C--test=scenarios -- -- --skip cm:: --skip sa::)
