// The transforms of Winograd's F(4x4, 3x3) (Lavin and Gray 2015), which leave 36 products with a quarter of the work.
// The points are 0, +-A, +-B and infinity. These lose several times less precision than the usual 1 and 2.

#define A 0.625f
#define B 1.5f
#define AA (A * A)
#define BB (B * B)
#define INPUT_SCALE (1.0f / 32)  // so that no transformed input is larger than the largest input
#define FILTER_SCALE 16.0f       // keeps small weights clear of half precision's denormals, which phones flush

// Each takes a line of a square, whose members are `step` apart, and transforms it in place.
INLINE void transform_filter(vec *g, int step) {
    const vec g0 = g[0], g1 = g[step], g2 = g[2 * step];
    const float over_a = 1 / (2 * AA * (AA - BB)), over_b = 1 / (2 * BB * (BB - AA));
    const vec even_a = over_a * (g0 + AA * g2), even_b = over_b * (g0 + BB * g2);
    g[0] = g0 * (1 / (AA * BB));
    g[step] = even_a + (over_a * A) * g1;
    g[2 * step] = even_a - (over_a * A) * g1;
    g[3 * step] = even_b + (over_b * B) * g1;
    g[4 * step] = even_b - (over_b * B) * g1;
    g[5 * step] = g2;
}

INLINE void transform_input(vec *d, int step) {
    const vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
    const vec even_a = d4 - BB * d2, odd_a = d3 - BB * d1, even_b = d4 - AA * d2, odd_b = d3 - AA * d1;
    d[0] = (AA * BB) * d0 - (AA + BB) * d2 + d4;
    d[step] = even_a + A * odd_a;
    d[2 * step] = even_a - A * odd_a;
    d[3 * step] = even_b + B * odd_b;
    d[4 * step] = even_b - B * odd_b;
    d[5 * step] = (AA * BB) * d1 - (AA + BB) * d3 + d5;
}

INLINE void transform_output(vec *m, int step) {
    const vec sum_a = m[step] + m[2 * step], difference_a = m[step] - m[2 * step];
    const vec sum_b = m[3 * step] + m[4 * step], difference_b = m[3 * step] - m[4 * step];
    m[0] += sum_a + sum_b;
    m[step] = A * difference_a + B * difference_b;
    m[2 * step] = AA * sum_a + BB * sum_b;
    m[3 * step] = (AA * A) * difference_a + (BB * B) * difference_b + m[5 * step];
}

// A tile's batch item, first row and first column.
INLINE int3 tile_origin(uint tile, int out_h, int out_w) {
    const uint across = CEIL_DIV(out_w, 4), down = CEIL_DIV(out_h, 4), line = tile / across, item = line / down;
    return (int3)(item, (line - item * down) * 4, (tile - line * across) * 4);
}

// From some of the ordinary panels to 36 sets of panels, `step` apart.
kernel void winograd_filters(GRID, IN(w), OUT(filters), int channels, int first_panel, int step) {
    TAKE_ITEM(item);
    READ(weight, w);
    WRITE(act, filters);
    const uint at = item * LANES, tap_step = channels * PANEL, panel = at / tap_step;
    w += (first_panel + panel) * 9 * tap_step + (at - panel * tap_step);
    vec g[36];
    EACH(y, 3)
        EACH(x, 3) g[6 * y + x] = get_weight(w + (3 * y + x) * tap_step) * FILTER_SCALE;
    EACH(x, 3) transform_filter(g + x, 6);
    EACH(y, 6) {
        transform_filter(g + 6 * y, 1);
        EACH(x, 6) put_act(filters + (6 * y + x) * step + at, g[6 * y + x]);
    }
}

// To 36 matrices of tiles by channels, `step` apart.
kernel void winograd_inputs(GRID, IN(x), OUT(tiles), int first_tile, int step, WINDOW_ARGUMENTS) {
    TAKE_ITEM(item);
    READ(act, x);
    WRITE(act, tiles);
    OPEN_WINDOW;
    const uint at = item * LANES, tile = at / channels, channel = at - tile * channels;
    const int3 origin = tile_origin(first_tile + tile, out_h, out_w);
    vec d[36];
    EACH(i, 6)
        EACH(j, 6) {
            const int pixel = pixel_at(window, origin.x, origin.y + i - top, origin.z + j - left);
            const vec value =
                get_act(x + max(pixel, 0) + channel);  // no branch, so that all the loads are in flight at once
            d[6 * i + j] = pixel < 0 ? (vec)0 : value * INPUT_SCALE;
        }
    EACH(j, 6) transform_input(d + j, 6);
    EACH(i, 6) {
        transform_input(d + 6 * i, 1);
        EACH(j, 6) put_act(tiles + (6 * i + j) * step + at, d[6 * i + j]);
    }
}

kernel void winograd_outputs(GRID, IN(sums), int first_tile, int step, int first_column, int columns, int out_h,
                             int out_w, EPILOGUE_ARGUMENTS) {
    TAKE_ITEM(item);
    READ(float, sums);
    OPEN_EPILOGUE;
    const uint at = item * LANES, tile = at / columns, column = first_column + at - tile * columns;
    const int3 origin = tile_origin(first_tile + tile, out_h, out_w);
    vec m[36];
    EACH(i, 36) m[i] = fetch_f32(sums + i * step + at);
    EACH(j, 6) transform_output(m + j, 6);
    // The bias and the shift are the same all over a tile.
    vec offset = has_bias ? fetch_f32(bias + column) : (vec)0;
    if (shift_start >= 0) offset += get_act(shift + origin.x * shift_step + shift_start + column);
#define PLACE(i, j) \
    (((origin.x * out_h + min(origin.y + i, out_h - 1)) * out_w + min(origin.z + j, out_w - 1)) * width + column)
    EACH(i, 4) {
        transform_output(m + 6 * i, 1);
        EACH(j, 4)
            m[6 * i + j] =
                activate(m[6 * i + j] * (1 / (INPUT_SCALE * FILTER_SCALE)) + offset, ACTIVATED ? activation : 0);
    }
    if (has_residual)
        EACH(i, 4)
            EACH(j, 4) m[6 * i + j] += get_act(residual + PLACE(i, j));
    EACH(i, 4)
        EACH(j, 4)
            if (origin.y + i < out_h && origin.z + j < out_w) put_act(out + PLACE(i, j), m[6 * i + j]);
}
