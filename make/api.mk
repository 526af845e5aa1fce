# The listing of the public API, in api/. A released line may never change or go.

LIBRARIES := mad-core hca-mthca hca-sim
API_DIR := $(TARGET_DIR)/api

.PHONY: api test-api list-api

# Stable rustdoc writes JSON only for the crates that RUSTC_BOOTSTRAP names.
list-api:
	RUSTC_BOOTSTRAP=mad_core,hca_mthca,hca_sim RUSTDOCFLAGS="-Zunstable-options --output-format=json" \
		$(CARGO) doc --locked --quiet --no-deps --target-dir $(API_DIR) $(addprefix -p ,$(LIBRARIES))
	mkdir -p $(API_DIR)/listing
	for library in $(LIBRARIES); do $(CARGO) run --locked --quiet -p api-listing -- \
		$(API_DIR)/doc/$$(echo $$library | tr - _).json >$(API_DIR)/listing/$$library.txt || exit; done

api: list-api
	cp $(API_DIR)/listing/*.txt api/

test-api: list-api
	@for library in $(LIBRARIES); do diff -u api/$$library.txt $(API_DIR)/listing/$$library.txt || { \
		echo "the API has changed; review the above, then commit what \`make api\` writes" >&2; exit 1; }; done
