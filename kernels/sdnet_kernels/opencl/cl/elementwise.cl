// Operations that only move or map values. An item takes LANES channels of one row.

#define TAKE_CHUNK(width) \
    TAKE_ITEM(item); \
    const uint across = CEIL_DIV(width, LANES); \
    const int row = item / across, channel = (item - row * across) * LANES, count = (width) - channel; \
    READ(act, x); \
    WRITE(act, out)

enum { MAP_ALONE, MAP_ADD, MAP_MULTIPLY };

// activation(x * factor + offset), then plus y or times y's one value. Each `y_rows` rows share a row of y.
kernel void map(GRID, IN(x), IN(y), OUT(out), int width, float factor, float offset, int activation, int with_y,
                int y_rows) {
    TAKE_CHUNK(width);
    READ(act, y);
    vec v = load(x, row * width + channel, count) * factor + offset;
    v = activation == GELU_TANH ? v * sigmoid(1.5957691216f * (v + 0.044715f * v * v * v)) : activate(v, activation);
    if (with_y == MAP_ADD) v += load(y, (uint)row / y_rows * width + channel, count);
    if (with_y == MAP_MULTIPLY) v *= get1_act(y);
    store(out, row * width + channel, count, v);
}

kernel void geglu(GRID, IN(x), OUT(out), int width) {
    TAKE_CHUNK(width);
    const int at = 2 * row * width + channel;
    store(out, row * width + channel, count, load(x, at, count) * gelu(load(x, at + width, count)));
}

kernel void glu(GRID, IN(x), IN(y), OUT(out), int width, int swish, float factor) {
    TAKE_CHUNK(width);
    READ(act, y);
    const vec gate = load(x, channel, count);
    const vec opening = swish ? gate * sigmoid(gate) : sigmoid(gate);
    store(out, channel, count, opening * load(y, channel, count) * factor);
}

// Each `gate_rows` rows share a row of the gate.
kernel void gated_add(GRID, IN(x), IN(y), IN(gate), OUT(out), int width, int gate_rows) {
    TAKE_CHUNK(width);
    READ(act, y);
    READ(act, gate);
    const int at = row * width + channel;
    const vec factor = load(gate, (uint)row / gate_rows * width + channel, count);
    store(out, at, count, load(x, at, count) + load(y, at, count) * factor);
}

// Copies a view of four axes out of each `unit` values. The last axis is `width` long, and the others count the rows.
kernel void rearrange(GRID, IN(x), OUT(out), int width, int unit, int start, int n0, int n1, int n2, int s0, int s1,
                      int s2, int s3) {
    TAKE_CHUNK(width);
    const uint middle = (uint)row / n2, outer = middle / n1;
    const int at = outer / n0 * unit + start + outer % n0 * s0 + middle % n1 * s1 + row % n2 * s2 + channel * s3;
    float lanes[LANES];
    if (s3 != 1)
        for (int i = 0; i < LANES; i++) lanes[i] = i < count ? get1_act(x + at + i * s3) : 0;
    store(out, row * width + channel, count, s3 == 1 ? load(x, at, count) : vec_from(0, lanes));
}

kernel void copy_rows(GRID, IN(x), OUT(out), int width, int x_start, int x_pitch, int out_start, int out_pitch) {
    TAKE_CHUNK(width);
    store(out, out_start + row * out_pitch + channel, count, load(x, x_start + row * x_pitch + channel, count));
}

// Writes each output pixel's taps side by side, and zeros up to `width`. With one tap, it upsamples.
kernel void gather_taps(GRID, IN(x), OUT(out), int width, int first_pixel, WINDOW_ARGUMENTS) {
    TAKE_CHUNK(width);
    OPEN_WINDOW;
    const int taps = size * size;
    vec v = 0;
    if (channels % LANES == 0 || (taps == 1 && channel < channels)) {
        const int tap = channel / channels, pixel = tap < taps ? tap_at(window, first_pixel + row, tap) : -1;
        if (pixel >= 0) v = load(x, pixel + channel - tap * channels, (tap + 1) * channels - channel);
    } else {
        float lanes[LANES];
        for (int i = 0; i < LANES; i++) {
            const int tap = (channel + i) / channels, pixel = tap < taps ? tap_at(window, first_pixel + row, tap) : -1;
            lanes[i] = pixel < 0 ? 0 : get1_act(x + pixel + channel + i - tap * channels);
        }
        v = vec_from(0, lanes);
    }
    store(out, row * width + channel, count, v);
}
