// The norms of transformers. Each row, or each head of a row, has a team. Gains are f32, padded to whole panels.

// norm(x) * gain * (1 + scale) + shift. A vector's `step` is 0 if it serves all batch items, and below 0 if it is absent.
kernel GROUP_OF(CREW) void ada_norm(GRID, IN(x), IN(gain), IN(scale), IN(shift), OUT(out), int rows, int channels,
                                    int item_rows, int has_gain, int scale_step, int shift_step, int centred,
                                    float epsilon) {
    local float shared[CREW];
    READ(act, x);
    READ(float, gain);
    READ(act, scale);
    READ(act, shift);
    WRITE(act, out);
    const int row = min(TEAM_INDEX, rows - 1), at = row * channels, item = row / item_rows;
#define EACH_CHUNK for (int c = MEMBER * LANES; c < channels; c += TEAM * LANES)
    vec sum = 0, squares = 0;
    if (centred) EACH_CHUNK sum += load(x, at + c, channels - c);
    const float mean = team_sum(lane_sum(sum), shared) / channels;
    EACH_CHUNK {
        const vec deviation = first_lanes(load(x, at + c, channels - c) - mean, channels - c, 0);
        squares += deviation * deviation;
    }
    const float factor = inverse_deviation(team_sum(lane_sum(squares), shared) / channels, epsilon);
    if (TEAM_INDEX >= rows) return;
    EACH_CHUNK {
        vec v = (load(x, at + c, channels - c) - mean) * factor;
        if (has_gain) v *= fetch_f32(gain + c);
        if (scale_step >= 0) v *= 1.0f + load(scale, item * scale_step + c, channels - c);
        if (shift_step >= 0) v += load(shift, item * shift_step + c, channels - c);
        store(out, at + c, channels - c, v);
    }
}

// `count` heads of `size` channels, `heads` to a position. The table repeats after `table_rows` positions.
kernel GROUP_OF(CREW) void rotary(GRID, IN(x), IN(table), IN(gain), OUT(out), int count, int size, int heads,
                                  int table_rows, int has_gain, int halves, float epsilon) {
    local float shared[CREW];
    READ(act, x);
    READ(act, table);
    READ(float, gain);
    WRITE(act, out);
    const int head = min(TEAM_INDEX, count - 1), at = head * size, pairs = size / 2;
    vec squares = 0;
    for (int c = MEMBER * LANES; c < size; c += TEAM * LANES) {
        const vec v = load(x, at + c, size - c);
        squares += v * v;
    }
    const float factor = inverse_deviation(team_sum(lane_sum(squares), shared) / size, epsilon);
    if (TEAM_INDEX >= count) return;
    table += head / heads % table_rows * size;
    for (int pair = MEMBER; pair < pairs; pair += TEAM) {
        const int i = halves ? pair : 2 * pair, j = halves ? pair + pairs : i + 1;
        const float a = get1_act(x + at + i) * (has_gain ? factor * gain[i] : 1);
        const float b = get1_act(x + at + j) * (has_gain ? factor * gain[j] : 1);
        const float cosine = get1_act(table + pair), sine = get1_act(table + pairs + pair);
        put1_act(out + at + i, a * cosine - b * sine);
        put1_act(out + at + j, b * cosine + a * sine);
    }
}
