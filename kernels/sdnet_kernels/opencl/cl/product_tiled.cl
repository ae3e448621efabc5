// An implicit-GEMM product for desktop GPUs. A work-group makes TILE_M x TILE_N sums through two alternating tiles in
// local memory, STEP words deep, and each thread keeps OWN_M x OWN_N of them in registers. LANES is 4.
//
// With HALF_MATH a word holds two neighbours in depth, so one instruction does two products and needs no broadcast.
// The half sums are moved into f32 ones every FLUSH steps, before their rounding errors add up.
//
// After blocks.cl, w is a quantised matrix, and each thread decodes its part on the way to local memory.

#define ACROSS (TILE_N / OWN_N)
#define DOWN (TILE_M / OWN_M)
#define THREADS (ACROSS * DOWN)
#define X_CHUNKS (TILE_M * STEP / 4)
#define W_CHUNKS (TILE_N * STEP / 4)
#define X_LOADS CEIL_DIV(X_CHUNKS, THREADS)
#define W_LOADS CEIL_DIV(W_CHUNKS, THREADS)
#define X_PITCH (TILE_M + 4)  // spreads the transposing stores over the banks

#if HALF_MATH
#define PER_WORD 2
#define FLUSH CEIL_DIV(HALF_TERMS, STEP)
typedef uint word;
typedef uint4 word4;
typedef uint4 x_chunk;
#define fetch_x(p) (*(global const uint4 *)(p))
#define x_words(chunk) (chunk)
#else
#define PER_WORD 1
typedef float word;
typedef float4 word4;
typedef raw_act x_chunk;
#define fetch_x fetch_act
#define x_words widen_act
#endif

#ifdef COLUMNS
typedef ushort stored;
typedef struct {
    Codes codes;
    Range range;
} w_chunk;
#define W_FROM(column, k) (COLUMNS_AT(w, column, depth) - w)
#define W_DEPTH(i) (CHUNK(i) / (TILE_N / 4) * PER_WORD)
#define FETCH_W(i) fetch_chunk(w + w_from[i], channel, W_DEPTH(i), multipliers)
INLINE w_chunk fetch_chunk(Block own, uint k, uint further, vec multipliers) {
    const uint i = (STEP * PER_WORD < RUN ? k % RUN : 0) + further;
    const w_chunk chunk = {codes_at(BLOCK_AT(own, k), RUN_AT(k), i & ~1),
                           scaled(range_at(BLOCK_AT(own, k), RUN_AT(k), i), multipliers)};
    return chunk;
}
#if HALF_MATH
INLINE uint4 decoded(w_chunk chunk) {
    const vec a = values_of(chunk.codes, 0, chunk.range), b = values_of(chunk.codes, 1, chunk.range);
    return (uint4)(pack((float2)(a.x, b.x)), pack((float2)(a.y, b.y)), pack((float2)(a.z, b.z)), pack((float2)(a.w, b.w)));
}
#define W_WORDS(i) decoded(w_next[i])
#else
#define W_WORDS(i) values_of(w_next[i].codes, (int)W_DEPTH(i) % 2, w_next[i].range)
#endif
#else
typedef weight stored;
#define W_FROM(column, k) ((column) / PANEL * panel_depth + (k)) * PANEL + (column) % PANEL
#if HALF_MATH
typedef uint4 w_chunk;
#define FETCH_W(i) (uint4)(*(global const uint2 *)(w + w_from[i]), *(global const uint2 *)(w + w_from[i] + PANEL))
#define W_WORDS(i) interleave(w_next[i].lo, w_next[i].hi)
#else
typedef raw_weight w_chunk;
#define FETCH_W(i) fetch_weight(w + w_from[i])
#define W_WORDS(i) widen_weight(w_next[i])
#endif
#endif

#define CHUNK(i) (thread + (i) * THREADS)
#define HAS_CHUNK(i, chunks) (((i) + 1) * THREADS <= (chunks) || thread + (i) * THREADS < (chunks))

kernel GROUP_OF(THREADS) void product(GRID, IN(x), IN(w), PRODUCT_ARGUMENTS) {
    local word4 x_tiles[2][STEP * X_PITCH / 4], w_tiles[2][STEP * TILE_N / 4];
    READ(act, x);
    READ(stored, w);
    OPEN_WINDOW;
    const uint thread = get_local_id(0);
    const uint tiles_across = CEIL_DIV(columns, TILE_N), tiles_down = CEIL_DIV(rows, TILE_M);
    const uint band = GROUP / tiles_across;
    const int slice = band / tiles_down;
    const int row0 = (band - slice * tiles_down) * TILE_M, column0 = (GROUP - band * tiles_across) * TILE_N;
    // Neighbouring threads share their columns and next neighbours their rows, which halves the local reads on NVIDIA.
    const uint across = thread / 2 % ACROSS, down = thread % 2 + thread / (2 * ACROSS) * 2;

    const int begin = DEPTH_BEGIN(slice), steps = (DEPTH_END(slice) - begin) / (STEP * PER_WORD);
    int tap = WINDOWED ? begin / channels : 0, channel = begin - tap * channels;
    x += slice * x_step;
#ifdef COLUMNS
    const vec multipliers = MULTIPLIERS(w, min(column0 + (int)(thread % (TILE_N / 4)) * 4, (columns - 1) & ~3), columns, depth);
#else
    w += slice * w_step + begin * PANEL;
#endif

    // Rows and columns past the edge read the last real ones, and their sums are dropped.
    int x_from[X_LOADS], w_from[W_LOADS];
#define AIM_X \
    EACH(i, X_LOADS) { \
        const int row = min(row0 + (int)(CHUNK(i) / (STEP / 4)), rows - 1); \
        const int pixel = WINDOWED ? tap_at(window, row, tap) : row * channels; \
        x_from[i] = WINDOWED && pixel < 0 ? -1 : pixel + (int)(CHUNK(i) % (STEP / 4)) * 4 * PER_WORD; \
    }
    AIM_X
    EACH(i, W_LOADS) {
        const uint chunk = thread + i * THREADS,
                   column = min(column0 + (int)(chunk % (TILE_N / 4)) * 4, (columns - 1) & ~3);
        w_from[i] = W_FROM(column, chunk / (TILE_N / 4) * PER_WORD);
    }

    x_chunk x_next[X_LOADS];
    w_chunk w_next[W_LOADS];
#define FETCH_TILES \
    EACH(i, X_LOADS) \
        if (HAS_CHUNK(i, X_CHUNKS)) \
            x_next[i] = WINDOWED && x_from[i] < 0 ? (x_chunk)0 : fetch_x(x + channel + x_from[i]); \
    EACH(i, W_LOADS) \
        if (HAS_CHUNK(i, W_CHUNKS)) w_next[i] = FETCH_W(i);

    float sums[OWN_M][OWN_N];
    EACH(m, OWN_M)
        EACH(n, OWN_N) sums[m][n] = 0;
#if HALF_MATH
    real2 recent[OWN_M][OWN_N];
    EACH(m, OWN_M)
        EACH(n, OWN_N) recent[m][n] = as_pair(0);
#endif

    FETCH_TILES
    UNROLLED(1) for (int step = 0; step < steps; step++) {
        const int side = step & 1;
        const bool more = step + 1 < steps;
        EACH(i, X_LOADS)
            if (HAS_CHUNK(i, X_CHUNKS)) {
                const word4 words = x_words(x_next[i]);
                local word *to =
                    (local word *)x_tiles[side] + CHUNK(i) % (STEP / 4) * 4 * X_PITCH + CHUNK(i) / (STEP / 4);
                to[0] = words.x, to[X_PITCH] = words.y, to[2 * X_PITCH] = words.z, to[3 * X_PITCH] = words.w;
            }
        EACH(i, W_LOADS)
            if (HAS_CHUNK(i, W_CHUNKS)) w_tiles[side][CHUNK(i)] = W_WORDS(i);
        // The next loads start before the barrier, and land while this step's arithmetic runs.
        if (more) {
#ifndef COLUMNS
            w += STEP * PER_WORD * PANEL;
#endif
            channel += STEP * PER_WORD;
            if (WINDOWED && channel == channels) {
                channel = 0;
                tap++;
                AIM_X
            }
            FETCH_TILES
        }
        SYNC();
        EACH(k, STEP) {
            word a[OWN_M], b[OWN_N];
            EACH(m, OWN_M / 4) SPREAD(word4, a, 4 * m, x_tiles[side][k * (X_PITCH / 4) + m * DOWN + down])
            EACH(n, OWN_N / 4) SPREAD(word4, b, 4 * n, w_tiles[side][k * (TILE_N / 4) + n * ACROSS + across])
#if HALF_MATH
            EACH(m, OWN_M)
                EACH(n, OWN_N) recent[m][n] += as_pair(a[m]) * as_pair(b[n]);
#else
            EACH(m, OWN_M)
                EACH(n, OWN_N) sums[m][n] += a[m] * b[n];
#endif
        }
#if HALF_MATH
        if (!more || step % FLUSH == FLUSH - 1) {
            EACH(m, OWN_M)
                EACH(n, OWN_N) {
                    sums[m][n] += (float)(real)(recent[m][n].x + recent[m][n].y);
                    recent[m][n] = as_pair(0);
                }
        }
#endif
    }

#define RESULT_ROWS OWN_M
#define RESULT_VECTORS (OWN_N / 4)
#define RESULT_ROW(m) (row0 + ((m) / 4 * DOWN + down) * 4 + (m) % 4)
#define RESULT_COLUMN(n) (column0 + ((n) * ACROSS + across) * 4)
    vec results[RESULT_ROWS][RESULT_VECTORS];
    EACH_RESULT(RESULT = FOUR_OF(sums[m], n))
    FINISH_RESULTS
}
