// An implicit-GEMM product of halves on tensor cores, with f32 sums. A work-group makes TILE_M x TILE_N sums, and each
// of its four warps a quarter of them. Local memory holds STAGES steps of the depth, which arrive while earlier ones
// are multiplied. LANES is 4.
//
// A step is 32 deep and a panel is 32 wide, so a line of either operand is four chunks. A stage holds x's TILE_M lines,
// and then 32 lines for each of w's panels.

#define STEP 32
#define THREADS 128
#define WARP_M (TILE_M / 2)
#define WARP_N (TILE_N / 2)
#define STAGE ((TILE_M + TILE_N) * 4)
#define X_LOADS (TILE_M * 4 / THREADS)
#define W_LOADS (TILE_N * 4 / THREADS)
#define LOADED_LINE(i) (thread / 4 + (i) * (THREADS / 4))
// The chunks of a line change places, so that a column of eight lines lies in eight different banks.
#define SWIZZLED(line, chunk) ((line) * 4 + ((chunk) ^ (line) / 2 % 4))
#define BAND 8  // Groups that run together take this many tiles of rows, so that they share both operands in the cache.

kernel GROUP_OF(THREADS) void product(GRID, IN(x), IN(w), PRODUCT_ARGUMENTS) {
    local uint4 stages[STAGES * STAGE] __attribute__((aligned(128)));
    OPEN_WARPS(THREADS);
    READ(half, x);
    READ(half, w);
    OPEN_WINDOW;
    const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
    const uint tiles_across = CEIL_DIV(columns, TILE_N), tiles_down = CEIL_DIV(rows, TILE_M);
    const int slice = GROUP / (tiles_across * tiles_down);
    const uint tile = GROUP - slice * tiles_across * tiles_down, band_top = tile / (BAND * tiles_across) * BAND;
    const uint band_height = min(tiles_down - band_top, (uint)BAND), in_band = tile - band_top * tiles_across;
    const int row0 = (band_top + in_band % band_height) * TILE_M, column0 = in_band / band_height * TILE_N;
    const uint warp_row = warp / 2 * WARP_M, warp_column = warp % 2 * WARP_N;

    const int begin = DEPTH_BEGIN(slice), steps = (DEPTH_END(slice) - begin) / STEP;
    const int first_tap = WINDOWED ? begin / channels : 0;
    int channel = begin - first_tap * channels, tap_y = first_tap / size, tap_x = first_tap % size;
    x += slice * x_step + thread % 4 * 8;
    w += slice * w_step + begin * PANEL + thread % 4 * 8;

    // Rows and panels past the edge read the last real ones, and their sums are dropped.
    int3 corners[X_LOADS];
    int x_from[X_LOADS], w_from[W_LOADS];
#define AIM_X EACH(i, X_LOADS) x_from[i] = pixel_at(window, corners[i].z, corners[i].y + tap_y, corners[i].x + tap_x);
    EACH(i, X_LOADS) {
        const int row = min(row0 + (int)LOADED_LINE(i), rows - 1);
        corners[i] = corner_of(window, row);
        x_from[i] = row * channels;
    }
    if (WINDOWED) AIM_X
    EACH(i, W_LOADS) {
        const int panel = min(column0 + (int)LOADED_LINE(i), columns - 1) / PANEL;
        w_from[i] = (panel * panel_depth + LOADED_LINE(i) % STEP) * PANEL;
    }
    const uint copied = SWIZZLED(thread / 4, thread % 4);
#define FETCH_STEP(stage) \
    { \
        EACH(i, X_LOADS) { \
            const bool inside = !WINDOWED || x_from[i] >= 0; \
            copy_async(stages, (stage) + copied + i * THREADS, x + channel + (inside ? x_from[i] : 0), inside); \
        } \
        EACH(i, W_LOADS) copy_async(stages, (stage) + copied + TILE_M * 4 + i * THREADS, w + w_from[i], true); \
        w += STEP * PANEL; \
        channel += STEP; \
        if (WINDOWED && channel == channels) { \
            channel = 0; \
            if (++tap_x == size) tap_x = 0, tap_y++; \
            AIM_X \
        } \
    }

    // Each half of a step is read into registers while the half before it is multiplied.
    uint a[2][WARP_M / 16][4], b[2][WARP_N / 16][4];
    const uint x_line = warp_row * 4, w_line = (TILE_M + warp_column) * 4;
    const uint own[2] = {SWIZZLED(lane % 16, lane / 16), SWIZZLED(lane % 16, 2 + lane / 16)};
#define READ_PART(part) \
    EACH(m, WARP_M / 16) load_matrices(a[part][m], stages, stage + x_line + own[part] + m * 64); \
    EACH(n, WARP_N / 16) load_transposed(b[part][n], stages, stage + w_line + own[n % 2] + (n / 2 * 2 + (part)) * 64);
#define MULTIPLY_PART(part) \
    EACH(m, WARP_M / 16) \
        EACH(n, WARP_N / 8) \
            multiply_matrices(sums[m][n], a[part][m], b[part][n / 2][n % 2 * 2], b[part][n / 2][n % 2 * 2 + 1]);

    float sums[WARP_M / 16][WARP_N / 8][4];
    EACH(m, WARP_M / 16) EACH(n, WARP_N / 8) EACH(i, 4) sums[m][n][i] = 0;
    EACH(step, STAGES) {
        if (step < steps) FETCH_STEP(step * STAGE)
        commit_copies();
    }
    await_copies(STAGES - 1);
    SYNC();
    uint stage = 0;
    READ_PART(0)
    UNROLLED(1) for (int step = 0; step < steps; step++) {
        READ_PART(1)
        MULTIPLY_PART(0)
        await_copies(STAGES - 2);
        SYNC();
        const uint spent = stage;
        stage = stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE;
        if (step + STAGES < steps) FETCH_STEP(spent)
        commit_copies();
        READ_PART(0)
        MULTIPLY_PART(1)
    }

    // A lane has two columns of each eight. Neighbours trade, so that each has four columns of each sixteen.
    vec results[WARP_M / 8][WARP_N / 16];
    const bool odd = lane % 2;
    EACH(m, WARP_M / 8)
        EACH(n, WARP_N / 16) {
            const float2 first = (float2)(sums[m / 2][2 * n][m % 2 * 2], sums[m / 2][2 * n][m % 2 * 2 + 1]);
            const float2 second = (float2)(sums[m / 2][2 * n + 1][m % 2 * 2], sums[m / 2][2 * n + 1][m % 2 * 2 + 1]);
            float2 traded = odd ? first : second;
            traded.x = exchange(traded.x, 1);
            traded.y = exchange(traded.y, 1);
            results[m][n] = odd ? (vec)(traded, second) : (vec)(first, traded);
        }
#define RESULT_ROWS (WARP_M / 8)
#define RESULT_VECTORS (WARP_N / 16)
#define RESULT_ROW(m) (row0 + warp_row + (m) * 8 + lane / 4)
#define RESULT_COLUMN(n) (column0 + warp_column + (n) * 16 + lane % 2 * 8 + lane / 2 % 2 * 4)
    FINISH_RESULTS
}
