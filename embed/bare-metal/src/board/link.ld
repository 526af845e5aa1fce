ENTRY(pvh_entry)

SECTIONS {
    . = 1M;
    .text : { *(.text .text.*) }
    .note : { KEEP(*(.note.pvh)) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) *(.got) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
