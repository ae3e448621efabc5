// A linear layer straight from a quantised matrix, on x86. With INTEGER, x is rounded to bytes with a scale for each run
// and meets the codes in integer dot products. Otherwise both are bf16.
//
// `pack` lays x out in tiles of a few rows. `multiply` then takes GROUP channels at a time: it decodes CHUNK runs of them
// into panels that stay in the first cache, and passes every tile by each. No sum depends on the number of threads.

#include <math.h>
#include <omp.h>

#include "blocks.h"

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

#if __AVX512BW__
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i Raw;
#else
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i Raw;
#endif
VECTOR(Floats, float, LANES);
VECTOR(Words, int32_t, LANES);

#define PANEL (2 * LANES)
#if INTEGER
#define TILE (LANES == 16 ? 6 : 3)  // as many rows as the registers hold
#define WORDS (RUN / 4)
#define CHUNK 16
#else
#define TILE 12
#define WORDS (RUN / 2)
#define CHUNK 8
#endif

typedef struct {
    int32_t words[WORDS][TILE];
#if INTEGER
    float scale[TILE];
    union {
        int32_t start;  // of a dot product, which takes ZERO off every code
        float sum;      // of the rounded values, for a type with a least value
    } rest[TILE];
#endif
} TileRun;

typedef struct {
    int32_t words[WORDS][PANEL];
#if INTEGER
    float step[PANEL], least[PANEL];
#endif
} PanelRun;

typedef struct {
    PanelRun panels[GROUP / PANEL][CHUNK];
    float sums[GROUP / PANEL][MOST_ROWS][PANEL];
} Room;
_Static_assert(sizeof(Room) <= THREAD_BYTES && sizeof(TileRun) <= TILE * RUN_BYTES && ROW_STEP % TILE == 0, "");

INLINE void pack_run(const act *x, TileRun *to, int m) {
    int32_t words[WORDS];
#if INTEGER
    float values[RUN], peak = 0, poison = 0;
#pragma omp simd reduction(max : peak) reduction(+ : poison)
    for (int i = 0; i < RUN; i++) {
        values[i] = widened(x[i]);
        peak = fabsf(values[i]) > peak ? fabsf(values[i]) : peak;
        poison += values[i] * 0;  // a maximum hides NaN
    }
    const float scale = peak / 127 + poison, inverse = peak > 1e-30f ? 127 / peak : 0;
    int8_t codes[RUN];
    int sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < RUN; i++) {
        const int code = rintf(values[i] * inverse);
        codes[i] = code, sum += code;
    }
    to->scale[m] = scale;
    if (ZERO)
        to->rest[m].start = -ZERO * sum;
    else
        to->rest[m].sum = scale * sum;
    memcpy(words, codes, sizeof words);
#else
    memcpy(words, x, sizeof words);
#endif
    EACH(word, WORDS) to->words[word][m] = words[word];
}

// A chunk's tiles lie together, so that they are read in one stream.
#define TILE_AT(tile, first, count) (packed + (first) * CEIL_DIV(rows, TILE) + (tile) * (count))

void pack(const act *x, TileRun *packed, long rows, long depth, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long tile = 0; tile < CEIL_DIV(rows, TILE); tile++)
        for (long nth = 0; nth < depth / RUN; nth++) {
            const long first = nth / CHUNK * CHUNK;
            TileRun *to = TILE_AT(tile, first, MIN(CHUNK, depth / RUN - first)) + nth % CHUNK;
            for (int m = 0; m < TILE; m++) pack_run(x + MIN(tile * TILE + m, rows - 1) * depth + nth * RUN, to, m);
        }
}

INLINE void decode_into(const uint8_t *row, long nth, float multiplier, PanelRun *to, int lane) {
#if INTEGER
    const Run run = decode(row, nth);
    to->step[lane] = run.step[0] * multiplier, to->least[lane] = run.least[0] * multiplier;
    EACH(word, WORDS) to->words[word][lane] = run.codes.words[word];
#else
    act values[RUN];
    expand_run(row, nth, multiplier, values);
    EACH(word, WORDS) memcpy(&to->words[word][lane], values + 2 * word, 4);
#endif
}

#if INTEGER
INLINE Raw dot(Raw sum, Raw codes, Raw x) {
#if __AVX512VNNI__ || (__AVXVNNI__ && LANES == 8)
    return X86(dpbusd_epi32)(sum, codes, x);
#else
    return X86(add_epi32)(sum, X86(madd_epi16)(X86(maddubs_epi16)(codes, x), X86(set1_epi16)(1)));
#endif
}
#endif

#define EACH_SUM EACH(m, TILE) EACH(n, 2)
#define WORDS_OF(word) ((Raw)((const Words *)w->words[word])[n])

static __attribute__((noinline)) void add_chunk(const TileRun *x, const PanelRun *w, long count, int fresh, Floats *kept) {
    Floats sums[TILE][2];
    EACH_SUM sums[m][n] = fresh ? (Floats){0} : kept[2 * m + n];
    for (; count; count--, x++, w++) {
#if INTEGER
        Raw dots[TILE][2];
        EACH_SUM dots[m][n] = X86(set1_epi32)(ZERO ? x->rest[m].start : 0);
        EACH(word, WORDS) {
            EACH_SUM dots[m][n] = dot(dots[m][n], WORDS_OF(word), X86(set1_epi32)(x->words[word][m]));
            __asm__ volatile("" ::: "memory");  // or GCC loads all the words first, and spills them
        }
        EACH_SUM {
            sums[m][n] += __builtin_convertvector((Words)dots[m][n], Floats) * ((const Floats *)w->step)[n] * x->scale[m];
            if (!ZERO) sums[m][n] += ((const Floats *)w->least)[n] * x->rest[m].sum;
        }
#else
        for (int word = 0; word < WORDS; word++)
            EACH_SUM sums[m][n] = _mm512_dpbf16_ps(sums[m][n], (__m512bh)WORDS_OF(word), (__m512bh)X86(set1_epi32)(x->words[word][m]));
#endif
    }
    EACH_SUM kept[2 * m + n] = sums[m][n];
}

#define BAND (192 / TILE)  // tiles, which stay in the second cache while a group's panels take turns

// Writes the channels from `begin` to `end`. `bias` and `residual` may be null.
void multiply(const TileRun *packed, const uint8_t *matrix, const float *multipliers, const act *bias, const act *residual,
              act *out, uint8_t *rooms, long rows, long columns, long depth, long begin, long end, long threads) {
    const long runs = depth / RUN, tiles = CEIL_DIV(rows, TILE), row_bytes = depth / BLOCK_VALUES * BLOCK_BYTES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long group = begin; group < end; group += GROUP) {
        Room *room = (Room *)(rooms + omp_get_thread_num() * THREAD_BYTES);
        const long width = MIN(GROUP, end - group), panels = CEIL_DIV(width, PANEL);
        for (long first = 0; first < runs; first += CHUNK) {
            const long count = MIN(CHUNK, runs - first);
            for (long i = 0; i < panels * PANEL; i++) {
                const long column = MIN(group + i, end - 1);
                const uint8_t *row = matrix + column * row_bytes;
                for (long at = 0; at <= CHUNK * RUN / BLOCK_VALUES * BLOCK_BYTES; at += 64)
                    __builtin_prefetch(row + 4 * row_bytes + first * RUN / BLOCK_VALUES * BLOCK_BYTES + at);
                for (long nth = 0; nth < count; nth++)
                    decode_into(row, first + nth, multipliers[column], &room->panels[i / PANEL][nth], i % PANEL);
            }
            for (long band = 0; band < tiles; band += BAND)
                for (long panel = 0; panel < panels; panel++)
                    for (long tile = band; tile < MIN(band + BAND, tiles); tile++)
                        add_chunk(TILE_AT(tile, first, count), room->panels[panel], count, !first, (Floats *)room->sums[panel][tile * TILE]);
        }
        for (long row = 0; row < rows; row++)
            for (long panel = 0; panel < panels; panel++) {
                const long column = group + panel * PANEL, at = row * columns + column, count = MIN(PANEL, end - column);
                float *sums = room->sums[panel][row];
                if (bias)
                    for (long i = 0; i < count; i++) sums[i] += widened(bias[column + i]);
                if (residual)
                    for (long i = 0; i < count; i++) sums[i] += widened(residual[at + i]);
                for (long i = 0; i < count; i++) out[at + i] = narrowed(sums[i]);
            }
    }
}
