// Fused attention for the transformers' heads of 128 channels, with both products in pairs of halves. A work-group
// takes 64 queries through all the keys, 128 at a time, in 32 KiB of local memory. A thread scores 8 queries against 8
// keys, and then sums 8 channels for the same queries. Each half sum takes in 64 products. LANES is 4.
//
// `pack_tiles` first lays the operands out as the products read them, a word being two neighbours in depth:
//   queries [tile][64 words][64 queries], keys [tile][64 words][128 keys], values [tile][64 words][128 channels].

#define HEAD 128
#define TILE_Q 64
#define TILE_K 128
#define THREADS 128
#define WORDS 64
#define STEP 16  // words in local memory at a time
#define Q_TILE (WORDS * TILE_Q / 4)  // in fours of words, as are the rest
#define KV_TILE (WORDS * TILE_K / 4)
#define Q_STEP (STEP * TILE_Q / 4)
#define KV_STEP (STEP * TILE_K / 4)
#define QUERY_SCALE 0.125f  // keeps the scores in range, and rounds nothing
#define PROBABILITY_SCALE -2  // as a power of two: leaves the half sums of values room

// An item writes four words. Heads follow each other, each with its queries and then its keys and values by turns.
kernel void pack_tiles(GRID, OUT(tiles), int first_head, HEADS_ARGUMENTS) {
    TAKE_ITEM(item);
    OPEN_HEADS;
    WRITE(uint4, tiles);
    const int q_size = CEIL_DIV(queries, TILE_Q) * Q_TILE, size = q_size + CEIL_DIV(keys, TILE_K) * 2 * KV_TILE;
    const int head = first_head + item / size, at = item % size;
    const uint in_kv = at - q_size, key0 = in_kv / (2 * KV_TILE) * TILE_K;
    const uint line = in_kv % KV_TILE / (TILE_K / 4), four = in_kv % (TILE_K / 4) * 4;
    uint words[4];
    if (at < q_size) {
        const int query = at / Q_TILE * TILE_Q + at % (TILE_Q / 4) * 4, channel = at % Q_TILE / (TILE_Q / 4) * 2;
        q += Q_AT(head) + channel;
        EACH(i, 4) words[i] = pack(unpack(*(global const uint *)(q + min(query + i, queries - 1) * q_pitch)) * QUERY_SCALE);
    } else if (in_kv / KV_TILE % 2 == 0) {
        k += K_AT(head) + 2 * line;
        EACH(i, 4) words[i] = *(global const uint *)(k + min((int)(key0 + four) + i, keys - 1) * k_pitch);
    } else {
        v += V_AT(head) + four;
        const int key = key0 + 2 * line;
        const uint4 pairs = interleave(fetch_f16(v + min(key, keys - 1) * v_pitch), fetch_f16(v + min(key + 1, keys - 1) * v_pitch));
        vstore4(pairs, 0, words);
    }
    tiles[item] = vload4(0, words);
}

#define OWN(i, at, count) (((i) / 4 * (count) + (at)) * 4 + (i) % 4)
#define QUERY(i) (query0 + (int)OWN(i, down, 8))
#define EACH_SUM EACH(i, 8) EACH(j, 8)
#define WIDE(pair) ((float)(real)((pair).x + (pair).y))
#define MULTIPLY(rows, columns) \
    EACH(word, STEP) { \
        uint a[8], b[8]; \
        EACH(i, 2) SPREAD(uint4, a, 4 * i, (rows)[word * (TILE_Q / 4) + i * 8 + down]) \
        EACH(j, 2) SPREAD(uint4, b, 4 * j, (columns)[word * (TILE_K / 4) + j * 16 + across]) \
        EACH_SUM recent[i][j] += as_pair(a[i]) * as_pair(b[j]); \
    }
// The next loads start before the barrier, and land while this step's arithmetic runs.
#define PASS_KV(side) \
    EACH(i, KV_STEP / THREADS) kv_steps[side][thread + i * THREADS] = kv_next[i]; \
    kv = min(kv + KV_STEP, kv_last); \
    EACH(i, KV_STEP / THREADS) kv_next[i] = tiles[kv + i * THREADS]
#define FETCH_QUERIES(step) EACH(i, Q_STEP / THREADS) q_next[i] = tiles[own_q + (step) * Q_STEP + i * THREADS]
// Every thread gets what `join` makes of the values of all those with the same queries.
#define SHARE(values, join) \
    EACH(i, 2) shares[2 * Q_STEP + across * 16 + i * 8 + down] = as_uint4(FOUR_OF(values, i)); \
    SYNC(); \
    EACH(i, 2) { \
        vec all = as_float4(shares[2 * Q_STEP + i * 8 + down]); \
        EACH(other, 15) all = join(all, as_float4(shares[2 * Q_STEP + (other + 1) * 16 + i * 8 + down])); \
        SPREAD(vec, values, 4 * i, all) \
    }
#define PLUS(a, b) ((a) + (b))

kernel GROUP_OF(THREADS) void attention(GRID, IN(tiles), int first_head, HEADS_ARGUMENTS) {
    // Until the probabilities are known, their place holds two steps of the queries and what the threads share.
    local uint4 kv_steps[2][KV_STEP], shares[Q_TILE];
    READ(uint4, tiles);
    WRITE(act, out);
    const uint thread = get_local_id(0), across = thread / 2 % 16, down = thread % 2 + thread / 32 * 2;
    const uint q_tiles = CEIL_DIV(queries, TILE_Q), size = q_tiles * Q_TILE + CEIL_DIV(keys, TILE_K) * 2 * KV_TILE;
    const uint nth = GROUP / q_tiles, tile = GROUP - nth * q_tiles;
    const int head = first_head + nth, query0 = tile * TILE_Q;
    const uint own_q = nth * size + tile * Q_TILE + thread, kv_last = (nth + 1) * size - KV_STEP + thread;
    uint kv = nth * size + q_tiles * Q_TILE + thread;
    const float factor = scale / QUERY_SCALE;

    uint4 kv_next[KV_STEP / THREADS], q_next[Q_STEP / THREADS];
    EACH(i, KV_STEP / THREADS) kv_next[i] = tiles[kv + i * THREADS];
    FETCH_QUERIES(0);
    float sums[8][8], highest[8], total[8];
    EACH(i, 8) highest[i] = MASKED, total[i] = 0;
    EACH_SUM sums[i][j] = 0;

    UNROLLED(1) for (int key0 = 0; key0 < keys; key0 += TILE_K) {
        real2 recent[8][8];
        EACH_SUM recent[i][j] = as_pair(0);
        UNROLLED(1) for (int step = 0; step < WORDS / STEP; step++) {
            const int side = step & 1;
            EACH(i, Q_STEP / THREADS) shares[side * Q_STEP + thread + i * THREADS] = q_next[i];
            PASS_KV(side);
            FETCH_QUERIES((step + 1) % (WORDS / STEP));
            SYNC();
            MULTIPLY(shares + side * Q_STEP, kv_steps[side])
        }

        float scores[8][8], peak[8];
        EACH_SUM scores[i][j] = WIDE(recent[i][j]);
        if (LIMITED || key0 + TILE_K > keys) {
            EACH(i, 8) {
                const int visible = LIMITED ? VISIBLE(head, QUERY(i)) : keys;
                EACH(j, 8)
                    if (key0 + (int)OWN(j, across, 16) >= visible) scores[i][j] = MASKED;
            }
        }
        EACH(i, 8) peak[i] = highest[i];
        EACH_SUM peak[i] = fmax(peak[i], scores[i][j]);
        SHARE(peak, fmax)
        EACH(i, 8) {
            const float fade = native_exp2((highest[i] - peak[i]) * factor), offset = PROBABILITY_SCALE - peak[i] * factor;
            highest[i] = peak[i];
            total[i] *= fade;
            EACH(j, 8) sums[i][j] *= fade;
            EACH(j, 8) total[i] += scores[i][j] = native_exp2(scores[i][j] * factor + offset);
        }
        SYNC();
#define SHARES(i, j) pack((float2)(scores[i][2 * (j)], scores[i][2 * (j) + 1]))
        EACH(j, 4)
            EACH(i, 2)
                shares[OWN(2 * j, across, 16) / 2 * (TILE_Q / 4) + i * 8 + down] =
                    (uint4)(SHARES(4 * i, j), SHARES(4 * i + 1, j), SHARES(4 * i + 2, j), SHARES(4 * i + 3, j));

        EACH_SUM recent[i][j] = as_pair(0);
        UNROLLED(1) for (int step = 0; step < WORDS / STEP; step++) {
            PASS_KV(step & 1);
            SYNC();
            MULTIPLY(shares + step * Q_STEP, kv_steps[step & 1])
        }
        EACH_SUM sums[i][j] += WIDE(recent[i][j]);
    }

    SYNC();
    SHARE(total, PLUS)
    out += OUT_AT(head);
    EACH(i, 8)
        EACH(j, 2)
            if (QUERY(i) < queries)
                put_act(out + QUERY(i) * heads * HEAD + OWN(4 * j, across, 16), FOUR_OF(sums[i], j) / total[i]);
}
