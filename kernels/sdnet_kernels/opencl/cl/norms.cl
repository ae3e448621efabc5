// Group and layer norms. No variance is a difference of large sums, so a large mean costs no precision.
// Gains and biases are f32, padded to whole panels.

// The mean and the summed squared deviation of each channel over a slab of pixels, as [item][slab][2][pitch].
kernel void slab_moments(GRID, IN(x), OUT(slabs), int pixels, int channels, int slab_pixels, int pitch) {
    TAKE_ITEM(item);
    READ(act, x);
    WRITE(float, slabs);
    const uint across = CEIL_DIV(channels, LANES), per_item = CEIL_DIV(pixels, slab_pixels);
    const int slab = item / across, channel = (item - slab * across) * LANES, batch_item = slab / per_item;
    const int pixel0 = (slab - batch_item * per_item) * slab_pixels, count = min(slab_pixels, pixels - pixel0);
    const int at = (batch_item * pixels + pixel0) * channels + channel;
    const vec pivot = load(x, at, channels - channel);
    vec sum = 0, squares = 0;
    UNROLLED(4) for (int i = 0; i < count; i++) {
        const vec deviation = load(x, at + i * channels, channels - channel) - pivot;
        sum += deviation;
        squares += deviation * deviation;
    }
    const vec lead = sum * (1.0f / count);
    put_f32(slabs + 2 * slab * pitch + channel, pivot + lead);
    put_f32(slabs + (2 * slab + 1) * pitch + channel, squares - sum * lead);
}

// One work-group for each group of each batch item.
kernel GROUP_OF(CREW) void group_moments(GRID, IN(slabs), OUT(moments), int pixels, int groups, int group_size,
                                         int slab_pixels, int pitch) {
    local float shared[CREW];
    READ(float, slabs);
    WRITE(float, moments);
    const int per_item = CEIL_DIV(pixels, slab_pixels), entries = per_item * group_size;
    const float share = 1.0f / ((float)pixels * group_size);
    slabs += GROUP / groups * per_item * 2 * pitch + GROUP % groups * group_size;
#define EACH_ENTRY(action) \
    UNROLLED(4) for (int entry = get_local_id(0); entry < entries; entry += CREW) { \
        const int slab = (uint)entry / group_size; \
        global const float *found = slabs + 2 * slab * pitch + entry - slab * group_size; \
        const float count = min(slab_pixels, pixels - slab * slab_pixels); \
        action; \
    }
    const float pivot = slabs[0];
    float sum = 0, squares = 0;
    EACH_ENTRY(sum += count * (found[0] - pivot))
    const float mean = pivot + crew_sum(sum, shared) * share;
    EACH_ENTRY(squares += found[pitch] + count * (found[0] - mean) * (found[0] - mean))
    const float variance = crew_sum(squares, shared) * share;
    if (get_local_id(0) == 0) vstore2((float2)(mean, variance < 0 ? 0 : variance), GROUP, moments);
}

kernel void merge_moments(GRID, IN(a), IN(b), OUT(moments), float share) {
    TAKE_ITEM(item);
    READ(float2, a);
    READ(float2, b);
    WRITE(float2, moments);
    const float gap = b[item].x - a[item].x;
    const float variance = (1 - share) * a[item].y + share * b[item].y + share * (1 - share) * gap * gap;
    moments[item] = (float2)(a[item].x + share * gap, variance);
}

kernel void group_norm(GRID, IN(x), IN(moments), IN(gain), IN(bias), OUT(out), int pixels, int channels, int groups,
                       int slab_pixels, float epsilon, int activation) {
    TAKE_ITEM(item);
    READ(act, x);
    READ(float2, moments);
    READ(float, gain);
    READ(float, bias);
    WRITE(act, out);
    const uint across = CEIL_DIV(channels, LANES), per_item = CEIL_DIV(pixels, slab_pixels),
               group_size = channels / groups;
    const int slab = item / across, channel = (item - slab * across) * LANES, batch_item = slab / per_item;
    const int pixel0 = (slab - batch_item * per_item) * slab_pixels, count = min(slab_pixels, pixels - pixel0);
    float means[LANES], scales[LANES];
    int group = channel / group_size, left = (group + 1) * group_size - channel;
    EACH(i, LANES) {
        const float2 found = moments[batch_item * groups + min(group, groups - 1)];
        means[i] = found.x;
        scales[i] = inverse_deviation(found.y, epsilon);
        if (--left == 0) group++, left = group_size;
    }
    const vec mean = vec_from(0, means), scale = vec_from(0, scales) * fetch_f32(gain + channel);
    const vec offset = fetch_f32(bias + channel);
    const int at = (batch_item * pixels + pixel0) * channels + channel;
    UNROLLED(2) for (int i = 0; i < count; i++) {
        const vec v = (load(x, at + i * channels, channels - channel) - mean) * scale + offset;
        store(out, at + i * channels, channels - channel, activation ? v * sigmoid(v) : v);
    }
}

// One team for each row.
kernel GROUP_OF(CREW) void layer_norm(GRID, IN(x), IN(gain), IN(bias), OUT(out), int rows, int channels,
                                      float epsilon) {
    local float shared[CREW];
    READ(act, x);
    READ(float, gain);
    READ(float, bias);
    WRITE(act, out);
    const int at = min(TEAM_INDEX, rows - 1) * channels;
#define EACH_CHUNK for (int c = MEMBER * LANES; c < channels; c += TEAM * LANES)
    vec sum = 0, squares = 0;
    EACH_CHUNK sum += load(x, at + c, channels - c);
    const float mean = team_sum(lane_sum(sum), shared) / channels;
    EACH_CHUNK {
        const vec deviation = first_lanes(load(x, at + c, channels - c) - mean, channels - c, 0);
        squares += deviation * deviation;
    }
    const float scale = inverse_deviation(team_sum(lane_sum(squares), shared) / channels, epsilon);
    if (TEAM_INDEX >= rows) return;
    EACH_CHUNK {
        const vec normal = (load(x, at + c, channels - c) - mean) * scale;
        store(out, at + c, channels - c, normal * fetch_f32(gain + c) + fetch_f32(bias + c));
    }
}
