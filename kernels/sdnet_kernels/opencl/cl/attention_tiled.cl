// Fused attention for GPUs, with a running softmax (Dao et al. 2022). A work-group of DOWN x ACROSS threads takes
// TILE_Q queries through all the keys, TILE_K at a time. A thread scores OWN_Q queries against OWN_K keys, and then
// sums OWN_D of the HEAD channels for the same queries. `scale` includes log2(e). LANES is 4.
//
// Scores are always f32. With HALF_MATH, one tile's probabilities and values are multiplied in pairs of halves.

#define THREADS (DOWN * ACROSS)
#define TILE_Q (DOWN * OWN_Q)
#define TILE_K (ACROSS * OWN_K)
#define OWN_D (HEAD / ACROSS)
#define QUARTETS (HEAD / 4)
#define KV_PITCH (QUARTETS | 1)  // odd, so that neighbouring keys start in different banks
#define P_PITCH (TILE_Q / 4 + 2)
#define PER_WORD (1 + HALF_MATH)
#define V_LINES (TILE_K / PER_WORD)
#define LOADS(lines) CEIL_DIV((lines) * QUARTETS, THREADS)

// Keys and values take turns in one tile. Each is fetched into registers while the other is in use.
#define EACH_CHUNK(lines, action) \
    EACH(i, LOADS(lines)) { \
        const uint chunk = thread + i * THREADS, line = chunk / QUARTETS, quartet = chunk % QUARTETS; \
        if ((i + 1) * THREADS <= (lines) * QUARTETS || chunk < (lines) * QUARTETS) action; \
    }
#define FETCH(from, key) fetch_act(from + (min((int)(key), keys - 1) * from##_pitch + quartet * 4))
#define FETCH_KEYS(key0) EACH_CHUNK(TILE_K, next[i] = FETCH(k, key0 + line))
#define PUBLISH_KEYS EACH_CHUNK(TILE_K, kv_tile[line * KV_PITCH + quartet] = widen_act(next[i]))
#if HALF_MATH
typedef uint word;
typedef uint4 word4;
#define FIRST_KEY (key0 + line + line / ACROSS * ACROSS)
#define FETCH_VALUES \
    EACH_CHUNK(V_LINES, (next[2 * i] = FETCH(v, FIRST_KEY), next[2 * i + 1] = FETCH(v, FIRST_KEY + ACROSS)))
#define PUBLISH_VALUES EACH_CHUNK(V_LINES, v_tile[line * KV_PITCH + quartet] = interleave(next[2 * i], next[2 * i + 1]))
#define P_WORD(i, j) pack((float2)(scores[i][2 * j], scores[i][2 * j + 1]))
#else
typedef float word;
typedef float4 word4;
#define FETCH_VALUES EACH_CHUNK(TILE_K, next[i] = FETCH(v, key0 + line))
#define PUBLISH_VALUES PUBLISH_KEYS
#define P_WORD(i, j) scores[i][j]
#endif
#define SINGLE(d) (OWN_D / 4 * 4 * ACROSS + across * (OWN_D % 4) + (d))
#define QUERY(i) (query0 + (i) * DOWN + (int)down)

kernel GROUP_OF(THREADS) void attention(GRID, HEADS_ARGUMENTS) {
    local vec q_tile[TILE_Q * QUARTETS], kv_tile[TILE_K * KV_PITCH], row_parts[ACROSS * P_PITCH];
    local word4 p_tile[V_LINES * P_PITCH];
    local word4 *v_tile = (local word4 *)kv_tile;
    OPEN_HEADS;
    const uint thread = get_local_id(0), across = thread / 2 % ACROSS, down = thread % 2 + thread / (2 * ACROSS) * 2;
    const uint tiles = CEIL_DIV(queries, TILE_Q);
    const int head = GROUP / tiles, query0 = (GROUP - head * tiles) * TILE_Q;
    q += Q_AT(head);
    k += K_AT(head);
    v += V_AT(head);
    out += OUT_AT(head);

    raw_act next[PER_WORD * LOADS(V_LINES)];
    FETCH_KEYS(0)
    for (uint chunk = thread; chunk < TILE_Q * QUARTETS; chunk += THREADS)
        q_tile[chunk] =
            get_act(q + min(query0 + (int)(chunk / QUARTETS), queries - 1) * q_pitch + chunk % QUARTETS * 4) * scale;

    float sums[OWN_Q][OWN_D], highest[OWN_Q], total[OWN_Q];
    EACH(i, OWN_Q) {
        highest[i] = MASKED;
        total[i] = 0;
        EACH(d, OWN_D) sums[i][d] = 0;
    }

#if LIMITED
    int visible[OWN_Q];
    EACH(i, OWN_Q) visible[i] = VISIBLE(head, QUERY(i));
#endif
    const int stop = causal ? min(keys, query0 + TILE_Q) : keys;
    UNROLLED(1) for (int key0 = 0; key0 < stop; key0 += TILE_K) {
        PUBLISH_KEYS
        FETCH_VALUES
        SYNC();
        float scores[OWN_Q][OWN_K];
        EACH(i, OWN_Q)
            EACH(j, OWN_K) scores[i][j] = 0;
        UNROLLED(2) for (int quartet = 0; quartet < QUARTETS; quartet++) {
            vec b[OWN_K];
            EACH(j, OWN_K) b[j] = kv_tile[(j * ACROSS + across) * KV_PITCH + quartet];
            EACH(i, OWN_Q) {
                const vec a = q_tile[(i * DOWN + down) * QUARTETS + quartet];
                EACH(j, OWN_K) scores[i][j] += a.x * b[j].x;
                EACH(j, OWN_K) scores[i][j] += a.y * b[j].y;
                EACH(j, OWN_K) scores[i][j] += a.z * b[j].z;
                EACH(j, OWN_K) scores[i][j] += a.w * b[j].w;
            }
        }
        if (causal || key0 + TILE_K > keys) {
            EACH(i, OWN_Q)
                EACH(j, OWN_K)
                    if (key0 + j * ACROSS + (int)across > (causal ? min(QUERY(i), keys - 1) : keys - 1))
                        scores[i][j] = MASKED;
        }
#if LIMITED
        EACH(i, OWN_Q)
            EACH(j, OWN_K)
                if (key0 + j * ACROSS + (int)across >= visible[i]) scores[i][j] = MASKED;
#endif
        float peak[OWN_Q];
        EACH(i, OWN_Q) {
            peak[i] = highest[i];
            EACH(j, OWN_K) peak[i] = fmax(peak[i], scores[i][j]);
        }
        EACH(i, OWN_Q / 4) row_parts[across * P_PITCH + i * DOWN + down] = FOUR_OF(peak, i);
        SYNC();

        PUBLISH_VALUES
        if (key0 + TILE_K < stop) FETCH_KEYS(key0 + TILE_K)
        EACH(i, OWN_Q / 4) {
            vec shared_peak = row_parts[i * DOWN + down];
            EACH(other, ACROSS - 1) shared_peak = fmax(shared_peak, row_parts[(other + 1) * P_PITCH + i * DOWN + down]);
            SPREAD(vec, peak, 4 * i, shared_peak)
        }
        float fade[OWN_Q];
        EACH(i, OWN_Q) {
            fade[i] = native_exp2(highest[i] - peak[i]);
            highest[i] = peak[i];
            total[i] *= fade[i];
            if (!HALF_MATH)
                EACH(d, OWN_D) sums[i][d] *= fade[i];
            EACH(j, OWN_K) total[i] += scores[i][j] = native_exp2(scores[i][j] - peak[i]);
        }
        EACH(j, OWN_K / PER_WORD)
            EACH(i, OWN_Q / 4)
                p_tile[(j * ACROSS + across) * P_PITCH + i * DOWN + down] =
                    (word4)(P_WORD(4 * i, j), P_WORD(4 * i + 1, j), P_WORD(4 * i + 2, j), P_WORD(4 * i + 3, j));
        SYNC();

#if HALF_MATH
        real2 recent[OWN_Q][OWN_D];
        EACH(i, OWN_Q)
            EACH(d, OWN_D) recent[i][d] = as_pair(0);
#endif
        // A thread's channels are whole quartets as far as they go, then single ones.
        UNROLLED(8) for (int key = 0; key < V_LINES; key++) {
            word p[OWN_Q], values[OWN_D];
            local const word4 *line = v_tile + key * KV_PITCH;
            EACH(i, OWN_Q / 4) SPREAD(word4, p, 4 * i, p_tile[key * P_PITCH + i * DOWN + down])
            EACH(d, OWN_D / 4) SPREAD(word4, values, 4 * d, line[d * ACROSS + across])
            EACH(d, OWN_D % 4) values[OWN_D / 4 * 4 + d] = ((local const word *)line)[SINGLE(d)];
#if HALF_MATH
            EACH(i, OWN_Q)
                EACH(d, OWN_D) recent[i][d] += as_pair(p[i]) * as_pair(values[d]);
#else
            EACH(i, OWN_Q)
                EACH(d, OWN_D) sums[i][d] += p[i] * values[d];
#endif
        }
#if HALF_MATH
        EACH(i, OWN_Q)
            EACH(d, OWN_D) sums[i][d] = sums[i][d] * fade[i] + (float)(real)(recent[i][d].x + recent[i][d].y);
#endif
        SYNC();
    }

    EACH(i, OWN_Q / 4) row_parts[across * P_PITCH + i * DOWN + down] = FOUR_OF(total, i);
    SYNC();
    EACH(i, OWN_Q / 4) {
        vec whole = 0;
        EACH(other, ACROSS) whole += row_parts[other * P_PITCH + i * DOWN + down];
        SPREAD(vec, total, 4 * i, 1.0f / whole)
    }
    EACH(i, OWN_Q) {
        if (QUERY(i) >= queries) continue;
        global act *line = out + QUERY(i) * heads * HEAD;
        EACH(d, OWN_D / 4) put_act(line + (d * ACROSS + across) * 4, FOUR_OF(sums[i], d) * total[i]);
        EACH(d, OWN_D % 4) put1_act(line + SINGLE(d), sums[i][OWN_D / 4 * 4 + d] * total[i]);
    }
}
