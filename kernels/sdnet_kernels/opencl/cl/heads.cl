// What every attention kernel is told of its operands. q, k and v are rows of `*_pitch` channels, read from `*_start`
// on. With LIMITED, `limits` says how many keys are seen, in `limit_rows` pairs of digits for each batch item.

#define HEADS_ARGUMENTS \
    IN(q), IN(k), IN(v), IN(limits), OUT(out), int heads, int head_size, int queries, int keys, int causal, float scale, \
        int q_pitch, int q_start, int k_pitch, int k_start, int v_pitch, int v_start, int limit_rows
#define OPEN_HEADS \
    READ(act, q); \
    READ(act, k); \
    READ(act, v); \
    WRITE(act, out)

// Where a head's first token begins. Heads are counted through the whole batch.
#define HEAD_AT(head, tokens, pitch, start) ((head) / heads * (tokens) * (pitch) + (head) % heads * head_size + (start))
#define Q_AT(head) HEAD_AT(head, queries, q_pitch, q_start)
#define K_AT(head) HEAD_AT(head, keys, k_pitch, k_start)
#define V_AT(head) HEAD_AT(head, keys, v_pitch, v_start)
#define OUT_AT(head) HEAD_AT(head, queries, heads *head_size, 0)

#define MASKED -3e38f  // finite, so that differences of masked scores are not NaN

// It is at least one and at most all, whatever the input holds.
INLINE int limit_at(global const act *limits, int at, int keys) {
    return (int)fmin(fmax(256 * floor(get1_act(limits + 2 * at)) + floor(get1_act(limits + 2 * at + 1)), 1.0f), keys);
}
#define VISIBLE(head, query) \
    limit_at((global const act *)(limits_buffer + limits_at), (head) / heads * limit_rows + min(query, limit_rows - 1), keys)
