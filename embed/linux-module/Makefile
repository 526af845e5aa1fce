# make KDIR=/path/to/linux [LLVM=1]    builds mthca_echo.ko
# make KDIR=... initramfs              also target/initramfs, with the module and a shell
# Give it the LLVM and RUSTC settings with which that kernel was built.

KDIR ?= /lib/modules/$(shell uname -r)/build
RUSTC ?= rustc

.PHONY: modules modules_install initramfs clean

# Kbuild runs rustc in the kernel's tree, where rustup may choose another than it does here.
modules:
	@grep -qs '^CONFIG_RUST=y' $(KDIR)/.config || \
		{ echo "$(KDIR) is not a kernel built with CONFIG_RUST=y; set KDIR" >&2; exit 1; }
	@cd $(KDIR); wanted=$$(sed -n 's/^CONFIG_RUSTC_VERSION_TEXT="\(.*\)"/\1/p' .config); \
	found=$$($(RUSTC) --version); [ "$$found" = "$$wanted" ] || { echo "the kernel was built by" \
		"$$wanted, and this is $$found; set RUSTC or RUSTUP_TOOLCHAIN" >&2; exit 1; }
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

modules_install:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

initramfs: modules
	@ldd $$(command -v busybox) 2>&1 | grep -q 'not a dynamic' || \
		{ echo "a static busybox is missing; Debian's is busybox-static" >&2; exit 1; }
	BUSYBOX=$$(command -v busybox) $(KDIR)/usr/gen_init_cpio kernel/initramfs.list >target/initramfs

clean:
	rm -rf target
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@
