// An implicit-GEMM product for phones: no local memory and no barrier. Each thread makes OWN_M x OWN_N sums. LANES is 4.
// IMAGES reads both operands through the texture cache, HALF_MATH multiplies in half precision, and RAGGED takes any
// number of input channels.

#define QUADS (OWN_N / 4)
#define PER_PANEL (PANEL / OWN_N)
#define FLUSH 32  // products that a half sum takes in before it moves into an f32 one

#if HALF_MATH
typedef real4 quad;
#define to_floats(q) (vec)((float)(q).x, (float)(q).y, (float)(q).z, (float)(q).w)
#else
typedef float4 quad;
#endif

#if IMAGES
#define OPERAND(name) read_only image1d_buffer_t name, int name##_texel
#if HALF_MATH
#define texel read_imageh
#else
#define texel read_imagef
#endif
#define x_quad(at) texel(x, x_texel + ((at) >> 2))
#define w_quad(at) texel(w, w_texel + ((at) >> 2))
#else
#define OPERAND IN
#if HALF_MATH
#define x_quad(at) (*(global const real4 *)(x + (at)))
#define w_quad(at) (*(global const real4 *)(w + (at)))
#else
#define x_quad(at) get_act(x + (at))
#define w_quad(at) get_weight(w + (at))
#endif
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

    vec sums[OWN_M][QUADS];
    EACH(m, OWN_M) EACH(n, QUADS) sums[m][n] = 0;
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
                EACH(n, QUADS) sums[m][n] += a * w_quad(w_from + 4 * n);
            }
        }
#else
        while (channel < last) {
#if HALF_MATH
            quad recent[OWN_M][QUADS];
            EACH(m, OWN_M) EACH(n, QUADS) recent[m][n] = (quad)((real)0);
            const int pause = min(last, channel + FLUSH);
#else
#define recent sums
            const int pause = last;
#endif
            for (; channel < pause; channel += 4, w_from += 4 * PANEL) {
                quad a[OWN_M];
                EACH(m, OWN_M) a[m] = WINDOWED && x_from[m] < 0 ? (quad)0 : x_quad(x_from[m] + channel);
                EACH(n, QUADS) {
                    quad b[4];
                    EACH(i, 4) b[i] = w_quad(w_from + i * PANEL + 4 * n);
                    EACH(m, OWN_M) {
                        recent[m][n] += a[m].xxxx * b[0];
                        recent[m][n] += a[m].yyyy * b[1];
                        recent[m][n] += a[m].zzzz * b[2];
                        recent[m][n] += a[m].wwww * b[3];
                    }
                }
            }
#if HALF_MATH
            EACH(m, OWN_M) EACH(n, QUADS) sums[m][n] += to_floats(recent[m][n]);
#endif
        }
#endif
    }

    OPEN_EPILOGUE;
    EACH(m, OWN_M) EACH(n, QUADS) {
        const int row = row0 + m, column = column0 + 4 * n;
        if (row >= rows || column >= columns) continue;
        if (plain) PUT_PLAIN(slice, row, column, sums[m][n]);
        else finish(epilogue, row, column, sums[m][n]);
    }
}
