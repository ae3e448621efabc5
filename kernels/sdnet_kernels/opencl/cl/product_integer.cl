// A linear layer by integer dot products, for types with one step to a run. x is first rounded to bytes, with a scale
// for each run. The prelude defines dot_bytes(a, b, sum) for words of four signed bytes. LANES is 4, and so is COLUMNS.
//
// The rounded x lies as [tile of 64 rows][run][10][64]: eight words of bytes, the scale, and the sum of the run.
// If the type has a least value, the sum is a float to multiply that by. Otherwise it is an integer times -ZERO, and
// the dot products start from it.

#define TILE_M 64
#define WORDS (RUN / 4)
#define LINES (WORDS + 2)
#define X_RUN (LINES * TILE_M / 4)  // in fours of words

kernel void round_runs(GRID, IN(x), OUT(rounded), int first_row, int rows, int runs) {
    TAKE_ITEM(item);
    READ(act, x);
    WRITE(uint, rounded);
    const uint line = (uint)item / TILE_M, row = line / runs * TILE_M + (uint)item % TILE_M;
    x += ((first_row + min((int)row, rows - 1)) * runs + line % runs) * RUN;
    rounded += line * LINES * TILE_M + (uint)item % TILE_M;
    vec values[WORDS], peaks = 0, poison = 0, sums = 0;
    EACH(i, WORDS) {
        values[i] = get_act(x + 4 * i);
        peaks = fmax(peaks, fabs(values[i]));
        poison += values[i] * 0.0f;  // a maximum hides NaN
    }
    const float scale = fmax(fmax(peaks.x, peaks.y), fmax(peaks.z, peaks.w)) / 127 + dot(poison, (vec)1);
    const float inverse = 1 / fmax(scale, FLT_MIN);
    EACH(i, WORDS) {
        const vec codes = rint(values[i] * inverse);
        rounded[i * TILE_M] = as_uint(convert_char4(codes));
        sums += codes;
    }
    rounded[WORDS * TILE_M] = as_uint(scale);
    rounded[(WORDS + 1) * TILE_M] = HAS_LEAST ? as_uint(scale * dot(sums, (vec)1)) : -ZERO * (int)dot(sums, (vec)1);
}

// For each of four channels, a word of its four codes.
INLINE uint4 code_words(Codes low, Codes high) {
    const uint2 first = (low & 0xffffu) | high << 16, second = low >> 16 | (high & 0xffff0000u);
    return (uint4)(first.x, second.x, first.y, second.y);
}

// One run of OWN_M rows by OWN_N channels. X_LINE(line, m) and W_LINE(line, n) each give four rows or channels, and
// a channel's last two lines are its step and its least value.
#define ADD_RUN \
    { \
        int dots[OWN_M][OWN_N]; \
        uint a[2][OWN_M], b[2][OWN_N]; \
        EACH(m, OWN_M / 4) SPREAD(uint4, a[1], 4 * m, HAS_LEAST ? (uint4)0 : X_LINE((WORDS + 1), m)) \
        EACH(m, OWN_M) EACH(n, OWN_N) dots[m][n] = a[1][m]; \
        EACH(line, WORDS + 1 + HAS_LEAST) { \
            EACH(m, OWN_M / 4) SPREAD(uint4, a[line % 2], 4 * m, X_LINE(line, m)) \
            EACH(n, OWN_N / 4) SPREAD(uint4, b[line % 2], 4 * n, W_LINE(line, n)) \
            if (line < WORDS) \
                EACH(m, OWN_M) EACH(n, OWN_N) dots[m][n] = dot_bytes(a[line % 2][m], b[line % 2][n], dots[m][n]); \
        } \
        EACH(m, OWN_M) \
            EACH(n, OWN_N) { \
                sums[m][n] += dots[m][n] * as_float(b[0][n]) * as_float(a[0][m]); \
                if (HAS_LEAST) sums[m][n] += as_float(b[1][n]) * as_float(a[1][m]); \
            } \
    }
#define FINISH_ALL(row_of, column_of) \
    OPEN_EPILOGUE; \
    EACH(m, OWN_M) \
        EACH(n, OWN_N / 4) \
            if ((row_of) < rows && (column_of) < columns) \
                finish(epilogue, row_of, column_of, FOUR_OF(sums[m], n) * MULTIPLIERS(w, column_of, columns, depth))

#if TILED
// For cards: a work-group takes 64 rows by 128 channels through local memory, and decodes each code once.
#define THREADS 128
#define TILE_N 128
#define X_LINE(line, m) x_runs[side][line * (TILE_M / 4) + m * 8 + down]
#define W_LINE(line, n) w_runs[side][line * (TILE_N / 4) + n * 16 + across]
#define FETCH_RUN(run) \
    { \
        const Block block = BLOCK_AT(own, (run) * RUN); \
        EACH(i, 2) x_next[i] = x[(run) * X_RUN + min(thread + i * THREADS, X_RUN - 1u)]; \
        EACH(i, 4) codes[i] = codes_at(block, RUN_AT((run) * RUN), 8 * part + 2 * i); \
        if (part == 3) range = range_at(block, RUN_AT((run) * RUN), 0); \
    }

kernel GROUP_OF(THREADS) void product(GRID, IN(x), IN(w), PRODUCT_ARGUMENTS) {
    local uint4 x_runs[2][X_RUN], w_runs[2][LINES * TILE_N / 4];
    READ(uint4, x);
    READ(ushort, w);
    const uint thread = get_local_id(0), across = thread / 2 % 16, down = thread % 2 + thread / 32 * 2;
    const uint tiles_across = CEIL_DIV(columns, TILE_N), band = GROUP / tiles_across, runs = depth / RUN;
    const int row0 = band * TILE_M, column0 = (GROUP - band * tiles_across) * TILE_N;
    const uint part = thread / 32, four = thread % 32;
    const Block own = COLUMNS_AT(w, min(column0 + 4 * (int)four, (columns - 1) & ~3), depth);
    x += band * runs * X_RUN;
    float sums[OWN_M][OWN_N];
    EACH(m, OWN_M) EACH(n, OWN_N) sums[m][n] = 0;

    uint4 x_next[2];
    Codes codes[4];
    Range range;
    FETCH_RUN(0)
    UNROLLED(1) for (uint run = 0; run < runs; run++) {
        const int side = run & 1;
        EACH(i, 2)
            if (thread + i * THREADS < X_RUN) x_runs[side][thread + i * THREADS] = x_next[i];
        EACH(i, 2) w_runs[side][(2 * part + i) * 32 + four] = code_words(codes[2 * i], codes[2 * i + 1]);
        if (part == 3) {
            w_runs[side][WORDS * 32 + four] = as_uint4(range.step);
            if (HAS_LEAST) w_runs[side][(WORDS + 1) * 32 + four] = as_uint4(range.least);
        }
        FETCH_RUN(min(run + 1, runs - 1))
        SYNC();
        ADD_RUN
    }
    FINISH_ALL(row0 + (int)(m / 4 * 8 + down) * 4 + m % 4, column0 + (int)(n * 16 + across) * 4);
}
#else
// For phones: no local memory. OWN_N is 4.
#define X_LINE(line, m) x[run * X_RUN + line * (TILE_M / 4) + m]
#define W_LINE(line, n) \
    (line < WORDS ? code_words(codes_at(block, RUN_AT(run * RUN), 4 * line), codes_at(block, RUN_AT(run * RUN), 4 * line + 2)) \
                  : as_uint4(line == WORDS ? range.step : range.least))

kernel void product(GRID, IN(x), IN(w), PRODUCT_ARGUMENTS) {
    TAKE_ITEM(item);
    READ(uint4, x);
    READ(ushort, w);
    TAKE_PLACE(item);
    const Block own = COLUMNS_AT(w, column0, depth);
    const uint runs = depth / RUN;
    x += row0 / TILE_M * runs * X_RUN + row0 % TILE_M / 4;
    float sums[OWN_M][OWN_N];
    EACH(m, OWN_M) EACH(n, OWN_N) sums[m][n] = 0;
    UNROLLED(1) for (uint run = 0; run < runs; run++) {
        const Block block = BLOCK_AT(own, run * RUN);
        const Range range = range_at(block, RUN_AT(run * RUN), 0);
        ADD_RUN
    }
    FINISH_ALL(row0 + m, column0);
}
#endif
