# make KDIR=/path/to/linux [LLVM=1]    builds mthca_echo.ko
# Give it the LLVM and RUSTC settings with which that kernel was built.

KDIR ?= /lib/modules/$(shell uname -r)/build

.PHONY: modules modules_install clean

modules modules_install:
	@grep -qs '^CONFIG_RUST=y' $(KDIR)/.config || \
		{ echo "$(KDIR) is not a kernel built with CONFIG_RUST=y; set KDIR" >&2; exit 1; }
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

clean:
	rm -rf target
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@
