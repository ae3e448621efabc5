// Expands a quantised matrix into plain panels. An item writes a run of LANES channels, and COLUMNS is the same.

kernel void expand(GRID, IN(blocks), OUT(w), int columns, int depth) {
    TAKE_ITEM(item);
    READ(ushort, blocks);
    WRITE(weight, w);
    const uint runs = CEIL_DIV(depth, RUN), in_panel = PANEL / LANES;
    const int panel = item / in_panel / runs, k = item / in_panel % runs * RUN;
    const int column = panel * PANEL + item % in_panel * LANES;
    const Block block = BLOCK_AT(COLUMNS_AT(blocks, column, depth), k);
    const vec multipliers = MULTIPLIERS(blocks, column, columns, depth);
    w += (panel * runs * RUN + k) * PANEL + column % PANEL;
    EACH(part, 2) {
        const Range range = range_at(block, RUN_AT(k), 16 * part);
        EACH(pair, 8) {
            const int i = 16 * part + 2 * pair;
            const Codes codes = codes_at(block, RUN_AT(k), i);
            EACH(which, 2) JOIN(put_, WEIGHT)(w + (i + which) * PANEL, values_of(codes, which, range) * multipliers);
        }
    }
}
