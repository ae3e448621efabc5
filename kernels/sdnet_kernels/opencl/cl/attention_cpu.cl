// Fused attention for processors, with a running softmax. An item takes VECTORS x 16 queries, one in each lane, so
// nothing is ever summed across lanes and one program serves every head size up to MAX_HEAD. LANES is 16.

#define OWN 5  // keys, and later channels, whose sums are in registers at once
#define BLOCK_K 80
#define PADDED_HEAD (CEIL_DIV(MAX_HEAD, OWN) * OWN)
#define eight_f16(p) vload_half8(0, p)
#define eight_f32(p) vload8(0, p)
#define put_eight_f16(p, v) vstore_half8_rte(v, 0, p)
#define put_eight_f32(p, v) vstore8(v, 0, p)

// Widens `count` tokens into rows of `pitch` floats, with zeros after the channels and up to a multiple of OWN tokens.
INLINE void widen_block(float *block, int pitch, global const act *from, int from_pitch, int count, int head_size) {
    for (int token = 0; token < CEIL_DIV(count, OWN) * OWN; token++) {
        int d = 0;
        if (token < count) {
            for (; d + 8 <= head_size; d += 8)
                vstore8(JOIN(eight_, ACT)(from + token * from_pitch + d), 0, block + token * pitch + d);
            UNROLLED(1) for (; d < head_size; d++) block[token * pitch + d] = get1_act(from + token * from_pitch + d);
        }
        UNROLLED(1) for (; d < pitch; d++) block[token * pitch + d] = 0;
    }
}

kernel void attention(GRID, HEADS_ARGUMENTS) {
    TAKE_ITEM(item);
    OPEN_HEADS;
    const int tiles = CEIL_DIV(queries, VECTORS * LANES), head = item / tiles, query0 = item % tiles * VECTORS * LANES;
    const int own_queries = min(VECTORS * LANES, queries - query0), pitch = CEIL_DIV(head_size, OWN) * OWN;
    vec q_columns[MAX_HEAD][VECTORS], sums[PADDED_HEAD][VECTORS], scores[BLOCK_K][VECTORS], highest[VECTORS],
        total[VECTORS];
    float block[BLOCK_K * PADDED_HEAD];

    widen_block(block, pitch, q + Q_AT(head) + query0 * q_pitch, q_pitch, own_queries, head_size);
    for (int d = 0; d < head_size; d++)
        for (int i = 0; i < VECTORS * LANES; i++)
            ((float *)q_columns[d])[i] = block[min(i, own_queries - 1) * pitch + d] * scale;
    for (int d = 0; d < pitch; d++)
        EACH(i, VECTORS) sums[d][i] = 0;
    EACH(i, VECTORS) highest[i] = MASKED, total[i] = 0;

#if LIMITED
    vec visible[VECTORS];
    for (int i = 0; i < VECTORS * LANES; i++) ((float *)visible)[i] = VISIBLE(head, query0 + i);
#endif
    const int stop = causal ? query0 + own_queries : keys;
    for (int key0 = 0; key0 < stop; key0 += BLOCK_K) {
        const int count = min(BLOCK_K, stop - key0);
        vec held[OWN][VECTORS], peak[VECTORS], fade[VECTORS];
        widen_block(block, pitch, k + K_AT(head) + key0 * k_pitch, k_pitch, count, head_size);
        for (int key = 0; key < count; key += OWN) {
            EACH(j, OWN)
                EACH(i, VECTORS) held[j][i] = 0;
            for (int d = 0; d < head_size; d++)
                EACH(j, OWN)
                    EACH(i, VECTORS) held[j][i] += block[(key + j) * pitch + d] * q_columns[d][i];
            EACH(j, OWN)
                EACH(i, VECTORS) scores[key + j][i] = held[j][i];
        }
        if (causal) {
            const int16 lane = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            for (int key = 0; key < count; key++)
                EACH(i, VECTORS) scores[key][i] = lane + query0 + i * LANES < key0 + key ? (vec)MASKED : scores[key][i];
        }
#if LIMITED
        for (int key = 0; key < count; key++)
            EACH(i, VECTORS) scores[key][i] = visible[i] <= (float)(key0 + key) ? (vec)MASKED : scores[key][i];
#endif
        EACH(i, VECTORS) peak[i] = highest[i];
        for (int key = 0; key < count; key++)
            EACH(i, VECTORS) peak[i] = scores[key][i] > peak[i] ? scores[key][i] : peak[i];
        EACH(i, VECTORS) {
            fade[i] = power_of_two(highest[i] - peak[i]);
            highest[i] = peak[i];
            total[i] *= fade[i];
        }
        for (int key = 0; key < count; key++)
            EACH(i, VECTORS) total[i] += scores[key][i] = power_of_two(scores[key][i] - peak[i]);

        widen_block(block, pitch, v + V_AT(head) + key0 * v_pitch, v_pitch, count, head_size);
        for (int d = 0; d < pitch; d += OWN) {
            EACH(j, OWN)
                EACH(i, VECTORS) held[j][i] = sums[d + j][i] * fade[i];
            for (int key = 0; key < count; key++)
                EACH(j, OWN)
                    EACH(i, VECTORS) held[j][i] += block[key * pitch + d + j] * scores[key][i];
            EACH(j, OWN)
                EACH(i, VECTORS) sums[d + j][i] = held[j][i];
        }
    }

    EACH(i, VECTORS) total[i] = 1.0f / total[i];
    for (int d = 0; d < head_size; d++)
        EACH(i, VECTORS) sums[d][i] *= total[i];
    for (int i = 0; i < own_queries; i++) {
        const int at = OUT_AT(head) + (query0 + i) * heads * head_size;
        for (int d = 0; d < head_size; d++) block[d] = ((float *)sums[d])[i];
        int d = 0;
        for (; d + 8 <= head_size; d += 8) JOIN(put_eight_, ACT)(out + at + d, vload8(0, block + d));
        UNROLLED(1) for (; d < head_size; d++) put1_act(out + at + d, block[d]);
    }
}
