# From the PVH entry, in 32-bit protected mode with the start info in ebx, to Rust in long mode.

.section .note.pvh, "a", @note
    .balign 4
    .long 4, 8, 18                  # The lengths of the name and the value, and PHYS32_ENTRY.
    .asciz "Xen"
    .quad pvh_entry

.section .text.boot, "ax"
.code32
.global pvh_entry
pvh_entry:
    mov eax, offset stack_guard     # Unmapped, so that an overflow of the stack resets the CPU.
    shr eax, 21
    mov dword ptr [pages + eax * 8], 0
    mov eax, offset top_table
    mov cr3, eax
    mov eax, cr4
    or eax, 1 << 5                  # PAE
    mov cr4, eax
    mov ecx, 0xc0000080             # EFER
    rdmsr
    or eax, 1 << 8                  # Long mode
    wrmsr
    mov eax, cr0
    or eax, 1 << 31                 # Paging
    mov cr0, eax
    lgdt [gdt_pointer]
    ljmp {code_segment}, offset long_mode

.code64
long_mode:
    xor eax, eax
    mov ds, eax
    mov es, eax
    mov ss, eax
    lea rsp, [rip + stack_bottom + {stack_len}]
    mov edi, ebx
    call {start}

# The timer's interrupt only ends a `hlt`.
.global ignore_interrupt
ignore_interrupt:
    iretq

.section .data.boot, "aw"
# The first 4 GiB map to themselves in 2 MiB pages. The last GiB has the devices, and is uncached.
    .balign 4096
top_table:
    .quad gib_table + 0x3
    .balign 4096
gib_table:
    .quad pages + 0x0003, pages + 0x1003, pages + 0x2003, pages + 0x3003
    .balign 4096
pages:
    .set page, 0
    .rept 1536
    .quad (page << 21) + 0x83
    .set page, page + 1
    .endr
    .rept 512
    .quad (page << 21) + 0x9b
    .set page, page + 1
    .endr

gdt:
    .quad 0, 0x00af9b000000ffff     # Nothing, and 64-bit code.
gdt_pointer:
    .short 15
    .long gdt
