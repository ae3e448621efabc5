// An implicit-GEMM product for phones: no local memory and no barrier. Each thread makes OWN_M x OWN_N sums. LANES
// is 4. IMAGES reads both operands through the texture cache, HALF_MATH multiplies in half precision, and RAGGED takes
// any number of input channels.

#define QUARTETS (OWN_N / 4)
#define PER_PANEL (PANEL / OWN_N)
#define FLUSH 32  // products that a half sum takes in before it moves into an f32 one

// A quartet is four neighbouring values. Half ones are kept as two pairs, since NVIDIA's compiler fails on half4.
#if HALF_MATH
typedef uint2 quartet;
#define x_quartet(at) fetch_f16(x + (at))
#define w_quartet(at) fetch_f16(w + (at))
#if HALF_IMAGES
#define read_texel(image, at) as_uint2(read_imageh(image, at))
#else
#define read_texel(image, at) narrow(read_imagef(image, at))
#endif
#define BOTH(value) (real2)(value, value)
#define ADD_PRODUCTS(m, n, value, b) \
    recent[m][2 * n] += BOTH(value) * as_pair(b.x), recent[m][2 * n + 1] += BOTH(value) * as_pair(b.y)
#define VALUES(a) const real2 low = as_pair(a.x), high = as_pair(a.y)
#else
typedef float4 quartet;
#define x_quartet(at) get_act(x + (at))
#define w_quartet(at) get_weight(w + (at))
#define read_texel read_imagef
#define ADD_PRODUCTS(m, n, value, b) sums[m][n] += value * b
#define VALUES(a) const float2 low = a.lo, high = a.hi
#endif

#if IMAGES
#define OPERAND(name) read_only image1d_buffer_t name
#undef x_quartet
#undef w_quartet
#define x_quartet(at) read_texel(x, (at) >> 2)
#define w_quartet(at) read_texel(w, (at) >> 2)
#else
#define OPERAND IN
#endif

kernel void product(GRID, OPERAND(x), OPERAND(w), PRODUCT_ARGUMENTS) {
    TAKE_ITEM(item);
#if !IMAGES
    READ(act, x);
    READ(weight, w);
#endif
    OPEN_WINDOW;
    // Neighbours take one panel's columns and then BUNDLE sets of rows, so that a wave shares both operands.
    const uint in_panel = min(PER_PANEL, CEIL_DIV(columns, OWN_N)), panels = CEIL_DIV(columns, PANEL);
    const uint bundles = CEIL_DIV(rows, OWN_M * BUNDLE);
    const uint set = item / in_panel, block = set / BUNDLE, band = block / panels;
    const int slice = band / bundles, panel = block - band * panels;
    const int row0 = ((band - slice * bundles) * BUNDLE + set % BUNDLE) * OWN_M;
    const int column0 = panel * PANEL + (item - set * in_panel) * OWN_N;
    if (row0 >= rows || column0 >= columns) return;

    vec sums[OWN_M][QUARTETS];
    EACH(m, OWN_M)
        EACH(n, QUARTETS) sums[m][n] = 0;
    const int stop = DEPTH_END(slice);
    int k = DEPTH_BEGIN(slice), tap = k / channels;
    int w_from = slice * w_step + (panel * panel_depth + k) * PANEL + column0 % PANEL;
    for (; k < stop; tap++) {
        int x_from[OWN_M];
        EACH(m, OWN_M) {
            const int row = min(row0 + m, rows - 1);
            x_from[m] = WINDOWED ? tap_at(window, row, tap) : slice * x_step + row * channels;
        }
        int channel = k - tap * channels;
        const int last = min(channels, channel + stop - k);
        k += last - channel;
#if RAGGED
        for (; channel < last; channel++, w_from += PANEL) {
            EACH(m, OWN_M) {
                const float a = x_from[m] < 0 ? 0 : get1_act(x + x_from[m] + channel);
                EACH(n, QUARTETS) sums[m][n] += a * w_quartet(w_from + 4 * n);
            }
        }
#else
        while (channel < last) {
#if HALF_MATH
            real2 recent[OWN_M][2 * QUARTETS];
            EACH(m, OWN_M)
                EACH(n, 2 * QUARTETS) recent[m][n] = as_pair(0);
            const int pause = min(last, channel + FLUSH);
#else
            const int pause = last;
#endif
            for (; channel < pause; channel += 4, w_from += 4 * PANEL) {
                quartet a[OWN_M];
                EACH(m, OWN_M) a[m] = WINDOWED && x_from[m] < 0 ? (quartet)0 : x_quartet(x_from[m] + channel);
                EACH(n, QUARTETS) {
                    quartet b[4];
                    EACH(i, 4) b[i] = w_quartet(w_from + i * PANEL + 4 * n);
                    EACH(m, OWN_M) {
                        VALUES(a[m]);
                        ADD_PRODUCTS(m, n, low.x, b[0]);
                        ADD_PRODUCTS(m, n, low.y, b[1]);
                        ADD_PRODUCTS(m, n, high.x, b[2]);
                        ADD_PRODUCTS(m, n, high.y, b[3]);
                    }
                }
            }
#if HALF_MATH
            EACH(m, OWN_M)
                EACH(n, QUARTETS)
                    sums[m][n] += (vec)(unpack(as_word(recent[m][2 * n])), unpack(as_word(recent[m][2 * n + 1])));
#endif
        }
#endif
    }

    OPEN_EPILOGUE;
    EACH(m, OWN_M)
        EACH(n, QUARTETS) {
            const int row = row0 + m, column = column0 + 4 * n;
            if (row >= rows || column >= columns) continue;
            if (plain)
                PUT_PLAIN(slice, row, column, sums[m][n]);
            else
                finish(epilogue, row, column, sums[m][n]);
        }
}
