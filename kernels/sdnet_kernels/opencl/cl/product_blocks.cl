// A linear layer straight from a quantised matrix, for phones: no local memory and no barrier. A thread decodes COLUMNS
// channels in its registers, and multiplies OWN_M rows by them. LANES is 4.
//
// Neighbouring threads take neighbouring channels, so a wave reads whole lines of codes and shares each value of x.
// IMAGES reads x through the texture cache. With HALF_MATH a half sum takes in 16 products, and then moves into an f32 one.

#define PAIRS (COLUMNS / 2)

#if IMAGES
#define OPERAND(name) read_only image1d_buffer_t name
#else
#define OPERAND IN
#endif

#if HALF_MATH
typedef uint2 quartet;
#if !IMAGES
#define x_quartet(at) fetch_f16(x + (at))
#elif HALF_IMAGES
#define x_quartet(at) as_uint2(read_imageh(x, (at) >> 2))
#else
#define x_quartet(at) narrow(read_imagef(x, (at) >> 2))
#endif
#define BOTH(value) (real2)(value, value)
// A code in the lowest bits of 1024.0 is 1024 plus that code, so two become halves with no conversion.
#define CENTRED(word) (as_pair(((word) & 0x00ff00ffu) | 0x64006400u) - as_pair((0x6400u + MIDDLE) * 0x10001u))
#else
typedef float4 quartet;
#if IMAGES
#define x_quartet(at) read_imagef(x, (at) >> 2)
#else
#define x_quartet(at) get_act(x + (at))
#endif
#endif

kernel void product(GRID, OPERAND(x), IN(w), PRODUCT_ARGUMENTS) {
    TAKE_ITEM(item);
#if !IMAGES
    READ(act, x);
#endif
    READ(ushort, w);
    TAKE_PLACE(item);
    const Block own = COLUMNS_AT(w, column0, depth);
    int x_from[OWN_M];
    floats sums[OWN_M];
    EACH(m, OWN_M) {
        x_from[m] = min(row0 + m, rows - 1) * depth;
        sums[m] = 0;
    }

    const int stop = DEPTH_END(slice);
    UNROLLED(1) for (int k = DEPTH_BEGIN(slice); k < stop; k += RUN) {
        const Block block = BLOCK_AT(own, k);
        EACH(part, 2) {
            const Range range = scaled(range_at(block, RUN_AT(k), 16 * part), MULTIPLIERS(w, column0, columns, depth));
#if HALF_MATH
            real2 recent[OWN_M][PAIRS];
            EACH(m, OWN_M) EACH(n, PAIRS) recent[m][n] = as_pair(0);
#ifndef LEVEL
            float steps[COLUMNS], middles[COLUMNS];
            JOIN(vstore, COLUMNS)(range.step, 0, steps);
            JOIN(vstore, COLUMNS)(HAS_LEAST ? range.least + MIDDLE * range.step : (floats)0, 0, middles);
            real2 step[PAIRS], middle[PAIRS];
            EACH(n, PAIRS) {
                step[n] = as_pair(pack(vload2(n, steps)));
                middle[n] = as_pair(pack(vload2(n, middles)));
            }
#endif
#endif
            EACH(four, 4) {
                const int i = 16 * part + 4 * four;
                quartet a[OWN_M];
                EACH(m, OWN_M) a[m] = x_quartet(x_from[m] + k + i);
                EACH(pair, 2) {
                    const Codes codes = codes_at(block, RUN_AT(k), i + 2 * pair);
#if HALF_MATH
#ifdef LEVEL
                    float values[2][COLUMNS];
                    EACH(which, 2) JOIN(vstore, COLUMNS)(values_of(codes, which, range), 0, values[which]);
#endif
                    EACH(n, PAIRS) {
#ifdef LEVEL
                        const real2 b = as_pair(pack(vload2(n, values[0]))), c = as_pair(pack(vload2(n, values[1])));
#else
                        const real2 b = CENTRED(WORD_OF(codes, n)) * step[n] + middle[n];
                        const real2 c = CENTRED(WORD_OF(codes, n) >> 8) * step[n] + middle[n];
#endif
                        EACH(m, OWN_M) {
                            const real2 two = as_pair(pair ? a[m].y : a[m].x);
                            recent[m][n] += BOTH(two.x) * b;
                            recent[m][n] += BOTH(two.y) * c;
                        }
                    }
#else
                    const floats b = values_of(codes, 0, range), c = values_of(codes, 1, range);
                    EACH(m, OWN_M) {
                        sums[m] += (pair ? a[m].z : a[m].x) * b;
                        sums[m] += (pair ? a[m].w : a[m].y) * c;
                    }
#endif
                }
            }
#if HALF_MATH
            EACH(m, OWN_M) {
                float wide[COLUMNS];
                EACH(n, PAIRS) vstore2(unpack(as_word(recent[m][n])), n, wide);
                sums[m] += JOIN(vload, COLUMNS)(0, wide);
            }
#endif
        }
    }

    OPEN_EPILOGUE;
    EACH(m, OWN_M) {
        float own_sums[COLUMNS];
        JOIN(vstore, COLUMNS)(sums[m], 0, own_sums);
        EACH(n, COLUMNS / 4) {
            const int row = row0 + m, column = column0 + 4 * n;
            if (row >= rows || column >= columns) continue;
            if (plain)
                PUT_PLAIN(slice, row, column, FOUR_OF(own_sums, n));
            else
                finish(epilogue, row, column, FOUR_OF(own_sums, n));
        }
    }
}
