/* A binary that aborts on a panic never unwinds, and these tables are a twelfth of it. */
SECTIONS {
    /DISCARD/ : { *(EXCLUDE_FILE(*crtbegin*) .eh_frame) }
} INSERT AFTER .text;
