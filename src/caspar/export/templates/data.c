// The tables and constants of the solve, linked in.
__asm__(".pushsection .rodata\n.balign 64\n.globl @name@_data\n.hidden @name@_data\n@name@_data:\n.incbin \"" DATA "\"\n.popsection");
