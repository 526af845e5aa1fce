# The example embeddings: a Rust module for Linux, and an image with no operating system.

PACKAGES += bc bison busybox-static clang-16 flex libclang-16-dev libelf-dev linux-source-6.12 lld-16 \
	llvm-16 qemu-system-x86 xz-utils

.PHONY: linux-module bare-metal test-linux-module test-bare-metal lint-embed

LINUX_GUEST := $(TARGET_DIR)/linux-module
BARE_METAL := $(TARGET_DIR)/bare-metal/x86_64-unknown-none/release/bare-metal

bare_metal_cargo = cd embed/bare-metal && CARGO_TARGET_DIR=$(TARGET_DIR)/bare-metal \
	../../scripts/cross-cargo x86_64-unknown-none $(1) --locked --release

# One test at a time, since the guests' timeouts follow the wall clock.
define embed_test
	$(call require,qemu-system-x86_64 opensm ibping)
	$(MAKE) programs
	HCA_SIM=$(TARGET_DIR)/debug/hca-sim LINUX_GUEST=$(LINUX_GUEST) BARE_METAL=$(BARE_METAL) \
		$(CARGO) test $(SHARED) --test embed -- \
		--test-threads=1 --show-output $(1)
endef

# Builds the test kernel if it is not in the cache, the module, and an initramfs that holds it.
# Clippy can see the module's source only here, where there is a `kernel` crate.
linux-module:
	mkdir -p $(LINUX_GUEST)
	set -e; source=$$(scripts/cross-cargo --rust-src); cd embed/linux-module; \
	tree=$$(RUST_LIB_SRC=$$source kernel/build.sh); \
	PATH=$$(rustc --print sysroot)/bin:$$PATH $(MAKE) initramfs KDIR="$$tree" LLVM=$${LLVM:--16} \
		CLIPPY=1 KRUSTFLAGS=-Dwarnings CARGO="$(CARGO) --locked"; \
	cp target/initramfs $(LINUX_GUEST); cp "$$tree"/arch/x86/boot/bzImage $(LINUX_GUEST)/kernel

bare-metal:
	$(call bare_metal_cargo,build)

test-linux-module: linux-module bare-metal
	$(call embed_test,linux_module::$(TESTS))

test-bare-metal: bare-metal
	$(call embed_test,bare_metal::$(TESTS))

lint: lint-embed
lint-embed:
	$(call require,shellcheck)
	rustfmt --check --edition 2021 embed/linux-module/src/mthca_echo.rs embed/linux-module/empty.rs
	cd embed/linux-module && $(CARGO) tree --locked >/dev/null
	cd embed/bare-metal && $(CARGO) fmt --check
	$(call bare_metal_cargo,clippy) -- -D warnings
	shellcheck embed/linux-module/kernel/build.sh embed/linux-module/kernel/init
