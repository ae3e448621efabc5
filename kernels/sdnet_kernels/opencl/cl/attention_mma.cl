// Fused attention on tensor cores, with scores and sums in f32. A work-group of four warps takes TILE_Q queries
// through all the keys, TILE_K at a time. The queries and probabilities stay in registers. The values arrive in local
// memory while the keys are multiplied, and the next keys while the values are. HEAD is a multiple of 8.
//
// A lane has two rows of each 16, and shares them with the three lanes beside it.

#define THREADS 128
#define OWN_Q (TILE_Q / 64)       // a warp's queries, in sixteens
#define DEPTH CEIL_DIV(HEAD, 16)  // in sixteens, padded with zeros
#define PITCH (2 * DEPTH + 1)     // in chunks; it is odd so that eight lines lie in different banks
#define CHUNKS (TILE_K * 2 * DEPTH)
#define ROWS (2 * OWN_Q)
#define QUERY(row) (query0 + (int)(thread / 32 * 16 * OWN_Q + (row) * 8 + lane / 4))
#define PAIR(of, row, n, i) of[(row) / 2][n][(row) % 2 * 2 + (i)]
#define EACH_SCORE EACH(n, TILE_K / 8) EACH(i, 2)

// Keys past the end read the last real one, and are masked.
#define FETCH(tile, from, pitch, first_key) \
    EACH(i, CEIL_DIV(CHUNKS, THREADS)) { \
        const uint line = (thread + i * THREADS) / (2 * DEPTH), chunk = (thread + i * THREADS) % (2 * DEPTH); \
        const bool inside = HEAD % 16 == 0 || chunk < HEAD / 8; \
        const int at = min((first_key) + (int)line, keys - 1) * (pitch) + (inside ? chunk * 8 : 0); \
        if (CHUNKS % THREADS == 0 || line < TILE_K) copy_async(tile, line * PITCH + chunk, from + at, inside); \
    } \
    commit_copies()

kernel GROUP_OF(THREADS) void attention(GRID, HEADS_ARGUMENTS) {
    local uint4 k_tile[TILE_K * PITCH], v_tile[TILE_K * PITCH];
    OPEN_WARPS(THREADS);
    OPEN_HEADS;
    const uint thread = get_local_id(0), lane = thread % 32, tiles = CEIL_DIV(queries, TILE_Q);
    const int head = GROUP / tiles, query0 = (GROUP - head * tiles) * TILE_Q, pair = lane % 4 * 2;
    q += Q_AT(head) + pair;
    k += K_AT(head);
    v += V_AT(head);
    FETCH(k_tile, k, k_pitch, 0);

    uint own_queries[OWN_Q][DEPTH][4];
    float sums[OWN_Q][HEAD / 8][4], highest[ROWS], total[ROWS];
    int visible[ROWS];
    EACH(row, ROWS) {
        const int query = min(QUERY(row), queries - 1);
        EACH(n, 2 * DEPTH)
            own_queries[row / 2][n / 2][n % 2 * 2 + row % 2] =
                n < HEAD / 8 ? *(global const uint *)(q + query * q_pitch + n * 8) : 0;
        EACH(n, HEAD / 8) EACH(i, 2) PAIR(sums, row, n, i) = 0;
        highest[row] = MASKED;
        total[row] = 0;
        visible[row] = LIMITED ? VISIBLE(head, query) : keys;
        if (CAUSAL) visible[row] = min(visible[row], query + 1);
    }

    const uint k_own = (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2, v_own = lane % 16 * PITCH + lane / 16;
    const int stop = CAUSAL ? min(keys, query0 + TILE_Q) : keys;
    UNROLLED(1) for (int key0 = 0; key0 < stop; key0 += TILE_K) {
        await_copies(0);
        SYNC();
        FETCH(v_tile, v, v_pitch, key0);
        uint b[4];
        float scores[OWN_Q][TILE_K / 8][4];
        EACH(row, ROWS) EACH_SCORE PAIR(scores, row, n, i) = 0;
        EACH(d, DEPTH)
            EACH(n, TILE_K / 16) {
                load_matrices(b, k_tile, k_own + n * 16 * PITCH + 2 * d);
                EACH(m, OWN_Q)
                    EACH(i, 2) multiply_matrices(scores[m][2 * n + i], own_queries[m][d], b[2 * i], b[2 * i + 1]);
            }
        await_copies(0);
        SYNC();
        FETCH(k_tile, k, k_pitch, key0 + TILE_K);

        EACH(row, ROWS)
            if (key0 + TILE_K > visible[row])
                EACH_SCORE
                    if (key0 + n * 8 + pair + i >= visible[row]) PAIR(scores, row, n, i) = MASKED;
        uint shares[OWN_Q][TILE_K / 16][4];
        EACH(row, ROWS) {
            float peak = highest[row];
            EACH_SCORE peak = fmax(peak, PAIR(scores, row, n, i));
            EACH(i, 2) peak = fmax(peak, exchange(peak, 1 << i));
            const float fade = native_exp2((highest[row] - peak) * scale);
            highest[row] = peak;
            total[row] *= fade;
            EACH(n, HEAD / 8) EACH(i, 2) PAIR(sums, row, n, i) *= fade;
            EACH(n, TILE_K / 8) {
                const float2 two_scores = (float2)(PAIR(scores, row, n, 0), PAIR(scores, row, n, 1));
                const float2 two = native_exp2((two_scores - peak) * scale);
                total[row] += two.x + two.y;
                shares[row / 2][n / 2][n % 2 * 2 + row % 2] = two_halves(two.x, two.y);
            }
        }

        EACH(n, TILE_K / 16)
            EACH(d, DEPTH) {
                load_transposed(b, v_tile, v_own + n * 16 * PITCH + 2 * d);
                EACH(m, OWN_Q)
                    EACH(i, HEAD % 16 && d == DEPTH - 1 ? 1 : 2)
                        multiply_matrices(sums[m][2 * d + i], shares[m][n], b[2 * i], b[2 * i + 1]);
            }
    }
    await_copies(0);

    out += OUT_AT(head) + pair;
    EACH(row, ROWS) EACH(i, 2) total[row] += exchange(total[row], 1 << i);
    EACH(row, ROWS) {
        const float factor = 1 / total[row];
        if (QUERY(row) < queries)
            EACH(n, HEAD / 8)
                *(global uint *)(out + QUERY(row) * heads * HEAD + n * 8) =
                    two_halves(PAIR(sums, row, n, 0) * factor, PAIR(sums, row, n, 1) * factor);
    }
}
