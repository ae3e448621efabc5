// The steps around the two products of blocked attention. A block is some heads by some queries by some keys.
// `depth` is the head size, padded as the product needs it; `width` is the head size in whole panels.

#define BLOCK_ARGUMENTS \
    int first_head, int first_query, int block_queries, int first_key, int block_keys, int depth, int width
#define PROBABILITY_SCALE 10  // as a power of two: keeps small probabilities clear of half precision's denormals

// To [head][query][depth].
kernel void pack_queries(GRID, OUT(packed), BLOCK_ARGUMENTS, HEADS_ARGUMENTS) {
    TAKE_ITEM(item);
    OPEN_HEADS;
    WRITE(act, packed);
    const int across = CEIL_DIV(depth, LANES), d = item % across * LANES, row = item / across;
    const int at = Q_AT(first_head + row / block_queries) + (first_query + row % block_queries) * q_pitch + d;
    store(packed, row * depth + d, depth - d, d < head_size ? load(q, at, head_size - d) : (vec)0);
}

// To panels of keys, [head][panel][depth][PANEL], and of values, [head][panel][key][PANEL].
kernel void pack_keys(GRID, OUT(key_panels), OUT(value_panels), BLOCK_ARGUMENTS, HEADS_ARGUMENTS) {
    TAKE_ITEM(item);
    OPEN_HEADS;
    WRITE(act, key_panels);
    WRITE(act, value_panels);
    const int key = item % block_keys, d = item / block_keys % (width / LANES) * LANES,
              head = item / block_keys / (width / LANES);
    const bool present = first_key + key < keys && d < head_size;
    const vec values =
        present ? load(v, V_AT(first_head + head) + (first_key + key) * v_pitch + d, head_size - d) : (vec)0;
    put_act(value_panels + head * width * block_keys + (d / PANEL * block_keys + key) * PANEL + d % PANEL, values);
    float lanes[LANES];
    vec_into(present ? load(k, K_AT(first_head + head) + (first_key + key) * k_pitch + d, head_size - d) : (vec)0, 0,
             lanes);
    key_panels += head * depth * block_keys + (key / PANEL * depth + d) * PANEL + key % PANEL;
    EACH(i, LANES)
        if (d + i < depth) put1_act(key_panels + i * PANEL, lanes[i]);
}

// One team for each row of scores. Leaves each row's highest score and its total of probabilities in `rows_found`.
kernel GROUP_OF(CREW) void softmax(GRID, IN(scores), OUT(probabilities), OUT(rows_found), int rows, BLOCK_ARGUMENTS,
                                   HEADS_ARGUMENTS) {
    local float shared[CREW];
    READ(float, scores);
    WRITE(act, probabilities);
    WRITE(float2, rows_found);
    const int row = min(TEAM_INDEX, rows - 1);
    const int query = first_query + row % block_queries;
    const int visible = (LIMITED ? VISIBLE(first_head + row / block_queries, query) : causal ? query + 1 : keys) - first_key;
    scores += row * block_keys;
#define EACH_CHUNK UNROLLED(2) for (int key = MEMBER * LANES; key < block_keys; key += TEAM * LANES)
    vec peaks = MASKED, totals = 0;
    EACH_CHUNK {
        const vec found = first_lanes(fetch_f32(scores + key), visible - key, MASKED);
        peaks = found > peaks ? found : peaks;
    }
    float lanes[LANES], peak = MASKED;
    vec_into(peaks, 0, lanes);
    EACH(i, LANES) peak = fmax(peak, lanes[i]);
    peak = team_max(peak, shared);
    EACH_CHUNK {
        const vec p =
            first_lanes(power_of_two((fetch_f32(scores + key) - peak) * scale + PROBABILITY_SCALE), visible - key, 0);
        totals += p;
        if (TEAM_INDEX < rows) put_act(probabilities + row * block_keys + key, p);
    }
    const float total = team_sum(lane_sum(totals), shared);
    if (MEMBER == 0 && TEAM_INDEX < rows) rows_found[row] = (float2)(peak, total);
}

// Joins the `parts` blocks of keys, each of which left `slices` sums as [slice][row][width], `part_step` floats apart.
kernel void join_blocks(GRID, IN(sums), IN(rows_found), int rows, int parts, int slices, int part_step, int found_step,
                        BLOCK_ARGUMENTS, HEADS_ARGUMENTS) {
    TAKE_ITEM(item);
    OPEN_HEADS;
    READ(float, sums);
    READ(float2, rows_found);
    const int across = CEIL_DIV(head_size, LANES), d = item % across * LANES, row = item / across;
    float peak = MASKED;
    for (int part = 0; part < parts; part++) peak = fmax(peak, rows_found[part * found_step + row].x);
    vec sum = 0, total = 0;
    for (int part = 0; part < parts; part++) {
        const float2 found = rows_found[part * found_step + row];
        const vec fade = power_of_two((vec)((found.x - peak) * scale));
        total += fade * found.y;
        for (int slice = 0; slice < slices; slice++)
            sum += fade * fetch_f32(sums + part * part_step + (slice * rows + row) * width + d);
    }
    const int at = OUT_AT(first_head + row / block_queries) + (first_query + row % block_queries) * heads * head_size;
    store(out, at + d, head_size - d, sum / total);
}
