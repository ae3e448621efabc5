// An implicit-GEMM product for processors, of any shape. One item makes BLOCK_M x BLOCK_N sums: it widens a block of x
// into its own cache, and runs OWN_M rows by one panel at a time in vector registers. LANES is 16.

#define BLOCK_K 128
#define VECTORS (BLOCK_N / LANES)

kernel void product(GRID, IN(x), IN(w), PRODUCT_ARGUMENTS) {
    TAKE_ITEM(item);
    READ(act, x);
    READ(weight, w);
    OPEN_WINDOW;
    const int blocks_across = CEIL_DIV(columns, BLOCK_N), blocks_down = CEIL_DIV(rows, BLOCK_M);
    const int slice = item / blocks_across / blocks_down;
    const int row0 = item / blocks_across % blocks_down * BLOCK_M, column0 = item % blocks_across * BLOCK_N;
    const int own_rows = min(BLOCK_M, rows - row0), own_columns = min(BLOCK_N, columns - column0);
    const int padded_rows = CEIL_DIV(own_rows, OWN_M) * OWN_M;
    w += slice * w_step + column0 * panel_depth;

    vec sums[BLOCK_M][VECTORS];
    float block[BLOCK_M][BLOCK_K + LANES] __attribute__((aligned(64)));  // a last vector may run over
    int x_from[BLOCK_M], aimed_at = -1;
    for (int m = own_rows; m < padded_rows; m++)
        for (int k = 0; k < BLOCK_K; k++) block[m][k] = 0;

    const int begin = DEPTH_BEGIN(slice), stop = DEPTH_END(slice);
    for (int k0 = begin; k0 < stop; k0 += BLOCK_K) {
        const int count = min(BLOCK_K, stop - k0);
        for (int filled = 0; filled < count;) {
            const int tap = (k0 + filled) / channels, channel = (k0 + filled) % channels;
            const int run = min(channels - channel, count - filled);
            if (tap != aimed_at) {
                const bool windowed = size > 1 || stride > 1 || doubled;
                for (int m = 0; m < own_rows; m++)
                    x_from[m] = windowed ? tap_at(window, row0 + m, tap) : slice * x_step + (row0 + m) * channels;
                aimed_at = tap;
            }
            for (int m = 0; m < own_rows; m++)
                for (int k = 0; k < run; k += LANES)
                    vstore16(x_from[m] < 0 ? (vec)0 : load(x, x_from[m] + channel + k, run - k), 0,
                             block[m] + filled + k);
            filled += run;
        }
        for (int panel = 0; panel * PANEL < own_columns; panel++) {
            global const weight *panel_rows = w + (panel * panel_depth + k0) * PANEL;
            for (int m0 = 0; m0 < padded_rows; m0 += OWN_M) {
                vec low[OWN_M], high[OWN_M];
                EACH(m, OWN_M) {
                    low[m] = k0 == begin ? (vec)0 : sums[m0 + m][2 * panel];
                    high[m] = k0 == begin ? (vec)0 : sums[m0 + m][2 * panel + 1];
                }
                for (int k = 0; k < count; k++) {
                    const vec w_low = get_weight(panel_rows + k * PANEL),
                              w_high = get_weight(panel_rows + k * PANEL + LANES);
                    EACH(m, OWN_M) {
                        const vec a = block[m0 + m][k];
                        low[m] += a * w_low;
                        high[m] += a * w_high;
                    }
                }
                EACH(m, OWN_M) {
                    sums[m0 + m][2 * panel] = low[m];
                    sums[m0 + m][2 * panel + 1] = high[m];
                }
            }
        }
    }

    OPEN_EPILOGUE;
    for (int m = 0; m < own_rows; m++)
        for (int n = 0; n * LANES < own_columns; n++) {
            if (plain)
                PUT_PLAIN(slice, row0 + m, column0 + n * LANES, sums[m][n]);
            else
                finish(epilogue, row0 + m, column0 + n * LANES, sums[m][n]);
        }
}
