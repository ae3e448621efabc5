// Fused attention for GPUs, with a running softmax (Dao et al. 2022). A work-group of DOWN x ACROSS threads takes TILE_Q
// queries through all the keys, TILE_K at a time. A thread scores OWN_Q queries against OWN_K keys, and then sums
// OWN_D of the HEAD channels for the same queries. `scale` includes log2(e). LANES is 4.

#define THREADS (DOWN * ACROSS)
#define TILE_Q (DOWN * OWN_Q)
#define TILE_K (ACROSS * OWN_K)
#define OWN_D (HEAD / ACROSS)
#define QUADS (HEAD / 4)
#define KV_PITCH (QUADS | 1)       // odd, so that neighbouring keys start in different banks
#define P_PITCH (TILE_Q / 4 + 2)
#define KV_CHUNKS (TILE_K * QUADS)
#define KV_LOADS CEIL_DIV(KV_CHUNKS, THREADS)

#define SPREAD(to, at, from) { const vec four = from; to[at] = four.x; to[at + 1] = four.y; to[at + 2] = four.z; to[at + 3] = four.w; }
#define EACH_CHUNK(action) \
    EACH(i, KV_LOADS) { \
        const uint chunk = thread + i * THREADS, key = chunk / QUADS, quad = chunk % QUADS; \
        if ((i + 1) * THREADS <= KV_CHUNKS || chunk < KV_CHUNKS) action; \
    }
#define FETCH(from, pitch, key0) EACH_CHUNK(next[i] = fetch_act(from + min(key0 + (int)key, keys - 1) * pitch + quad * 4))
#define PUBLISH EACH_CHUNK(kv_tile[key * KV_PITCH + quad] = widen_act(next[i]))
#define QUERY(i) (query0 + (i) * DOWN + (int)down)

kernel GROUP_OF(THREADS) void attention(GRID, HEADS_ARGUMENTS) {
    local vec q_tile[TILE_Q * QUADS], kv_tile[TILE_K * KV_PITCH], p_tile[TILE_K * P_PITCH], row_parts[ACROSS * P_PITCH];
    OPEN_HEADS;
    const uint thread = get_local_id(0), across = thread / 2 % ACROSS, down = thread % 2 + thread / (2 * ACROSS) * 2;
    const uint tiles = CEIL_DIV(queries, TILE_Q);
    const int head = GROUP / tiles, query0 = (GROUP - head * tiles) * TILE_Q;
    q += Q_AT(head);
    k += K_AT(head);
    v += V_AT(head);
    out += OUT_AT(head);

    raw_act next[KV_LOADS];
    FETCH(k, k_pitch, 0)
    for (uint chunk = thread; chunk < TILE_Q * QUADS; chunk += THREADS)
        q_tile[chunk] = get_act(q + min(query0 + (int)(chunk / QUADS), queries - 1) * q_pitch + chunk % QUADS * 4) * scale;

    float sums[OWN_Q][OWN_D], highest[OWN_Q], total[OWN_Q];
    EACH(i, OWN_Q) {
        highest[i] = MASKED;
        total[i] = 0;
        EACH(d, OWN_D) sums[i][d] = 0;
    }

    const int stop = causal ? min(keys, query0 + TILE_Q) : keys;
    _Pragma("unroll 1") for (int key0 = 0; key0 < stop; key0 += TILE_K) {
        PUBLISH
        SYNC();
        FETCH(v, v_pitch, key0)
        float scores[OWN_Q][OWN_K];
        EACH(i, OWN_Q) EACH(j, OWN_K) scores[i][j] = 0;
        _Pragma("unroll 2") for (int quad = 0; quad < QUADS; quad++) {
            vec b[OWN_K];
            EACH(j, OWN_K) b[j] = kv_tile[(j * ACROSS + across) * KV_PITCH + quad];
            EACH(i, OWN_Q) {
                const vec a = q_tile[(i * DOWN + down) * QUADS + quad];
                EACH(j, OWN_K) scores[i][j] += a.x * b[j].x;
                EACH(j, OWN_K) scores[i][j] += a.y * b[j].y;
                EACH(j, OWN_K) scores[i][j] += a.z * b[j].z;
                EACH(j, OWN_K) scores[i][j] += a.w * b[j].w;
            }
        }
        if (causal || key0 + TILE_K > keys) {
            EACH(i, OWN_Q) EACH(j, OWN_K)
                if (key0 + j * ACROSS + (int)across > (causal ? min(QUERY(i), keys - 1) : keys - 1)) scores[i][j] = MASKED;
        }
        float peak[OWN_Q];
        EACH(i, OWN_Q) {
            peak[i] = highest[i];
            EACH(j, OWN_K) peak[i] = fmax(peak[i], scores[i][j]);
        }
        EACH(i, OWN_Q / 4)
            row_parts[across * P_PITCH + i * DOWN + down] = (vec)(peak[4 * i], peak[4 * i + 1], peak[4 * i + 2], peak[4 * i + 3]);
        SYNC();

        PUBLISH
        if (key0 + TILE_K < stop) FETCH(k, k_pitch, key0 + TILE_K)
        EACH(i, OWN_Q / 4) {
            vec shared_peak = row_parts[i * DOWN + down];
            EACH(other, ACROSS - 1) shared_peak = fmax(shared_peak, row_parts[(other + 1) * P_PITCH + i * DOWN + down]);
            SPREAD(peak, 4 * i, shared_peak)
        }
        EACH(i, OWN_Q) {
            const float fade = native_exp2(highest[i] - peak[i]);
            highest[i] = peak[i];
            total[i] *= fade;
            EACH(d, OWN_D) sums[i][d] *= fade;
            EACH(j, OWN_K) total[i] += scores[i][j] = native_exp2(scores[i][j] - peak[i]);
        }
        EACH(j, OWN_K) EACH(i, OWN_Q / 4)
            p_tile[(j * ACROSS + across) * P_PITCH + i * DOWN + down] =
                (vec)(scores[4 * i][j], scores[4 * i + 1][j], scores[4 * i + 2][j], scores[4 * i + 3][j]);
        SYNC();

        // A thread's channels are whole quads as far as they go, then single ones.
        _Pragma("unroll 8") for (int key = 0; key < TILE_K; key++) {
            float p[OWN_Q], values[OWN_D];
            local const vec *line = kv_tile + key * KV_PITCH;
            EACH(i, OWN_Q / 4) SPREAD(p, 4 * i, p_tile[key * P_PITCH + i * DOWN + down])
            EACH(d, OWN_D / 4) SPREAD(values, 4 * d, line[d * ACROSS + across])
            EACH(d, OWN_D % 4) values[OWN_D / 4 * 4 + d] = ((local const float *)line)[OWN_D / 4 * 4 * ACROSS + across * (OWN_D % 4) + d];
            EACH(i, OWN_Q) EACH(d, OWN_D) sums[i][d] += p[i] * values[d];
        }
        SYNC();
    }

    EACH(i, OWN_Q / 4)
        row_parts[across * P_PITCH + i * DOWN + down] = (vec)(total[4 * i], total[4 * i + 1], total[4 * i + 2], total[4 * i + 3]);
    SYNC();
    EACH(i, OWN_Q / 4) {
        vec whole = 0;
        EACH(other, ACROSS) whole += row_parts[other * P_PITCH + i * DOWN + down];
        SPREAD(total, 4 * i, 1.0f / whole)
    }
    EACH(i, OWN_Q) {
        if (QUERY(i) >= queries) continue;
        global act *line = out + QUERY(i) * heads * HEAD;
        EACH(d, OWN_D / 4)
            put_act(line + (d * ACROSS + across) * 4, (vec)(sums[i][4 * d], sums[i][4 * d + 1], sums[i][4 * d + 2], sums[i][4 * d + 3]) * total[i]);
        EACH(d, OWN_D % 4) put1_act(line + OWN_D / 4 * 4 * ACROSS + across * (OWN_D % 4) + d, sums[i][OWN_D / 4 * 4 + d] * total[i]);
    }
}
