ENTRY(pvh_entry)

SECTIONS {
    . = 1M;
    .text : { *(.text .text.*) }
    .note : { KEEP(*(.note.pvh)) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) *(.got) }
    .bss : { *(.bss .bss.*) }
    stack_guard = ALIGN(2M);
    stack_bottom = stack_guard + 2M;
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
