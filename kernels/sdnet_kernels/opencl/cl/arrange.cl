// Converts weights from a file's type as they come out of the staging buffer, and lays them out.

INLINE void put_bf16(global ushort *p, vec v) {
    const uint8 bits = as_uint8(v), nearest = bits + 0x7fffu + (bits >> 16 & 1u);
    *(global ushort8 *)p = convert_ushort8((isnan(v) ? (uint8)0x7fc00000u : nearest) >> 16);
}

// A staged block of `rows` x `span` holds some whole panels of a weight that is (out, channels, taps), from
// `first_entry` of each row on. When `gated`, it is two such blocks, the values and the gates, to be interleaved.
// An item writes one row of a panel. Those past `span` write the zeros that pad the depth. LANES is 8.
kernel void arrange_panels(GRID, IN(staged), OUT(w), int from, int rows, int span, int padded_span, int first_entry,
                           int first_panel, int channels, int taps, int panel_depth, int gated) {
    TAKE_ITEM(item);
    READ(uchar, staged);
    WRITE(weight, w);
    const int panel = (uint)item / padded_span, place = item - panel * padded_span, entry = first_entry + place;
    const int channel = (uint)entry / taps, k = place < span ? (entry - channel * taps) * channels + channel : entry;
    w += ((first_panel + panel) * panel_depth + k) * PANEL;
    for (int part = 0; part < PANEL; part += LANES) {
        float lanes[LANES];
        EACH(i, LANES) {
            const int column = panel * PANEL + part + i, row = gated ? column / 2 : column;
            const int at = (row + (gated && column % 2 ? rows : 0)) * span + place;
            lanes[i] = row < rows && place < span ? staged_value(staged, at, from) : 0;
        }
        JOIN(put_, WEIGHT)(w + part, vec_from(0, lanes));
    }
}

// The same for a gain or a bias, which is kept in f32 and padded with zeros.
kernel void arrange_vector(GRID, IN(staged), OUT(vector), int from, int rows, int first_column, int gated) {
    TAKE_ITEM(column);
    READ(uchar, staged);
    WRITE(float, vector);
    const int row = gated ? column / 2 : column;
    vector[first_column + column] = row < rows ? staged_value(staged, row + (gated && column % 2 ? rows : 0), from) : 0;
}

// The same for a quantised matrix, as blocks.cl reads it. A staged row is `span` bytes, and an item moves two of them.
kernel void arrange_blocks(GRID, IN(staged), OUT(w), int rows, int span, int padded_span, int first_byte, int first_panel,
                           int row_bytes, int gated) {
    TAKE_ITEM(item);
    READ(uchar, staged);
    WRITE(ushort, w);
    const uint words = padded_span / 2, panel = item / PANEL / words, at = item / PANEL % words * 2;
    const int column = panel * PANEL + item % PANEL, row = gated ? column / 2 : column;
    staged += (row + (gated && column % 2 ? rows : 0)) * span;
    const uint low = row < rows && at < span ? staged[at] : 0, high = row < rows && at + 1 < span ? staged[at + 1] : 0;
    w[((first_panel + panel) * row_bytes + first_byte + at) / 2 * PANEL + item % PANEL] = low | high << 8;
}
