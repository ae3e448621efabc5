// Sums and maxima over teams of TEAM neighbouring threads, in a fixed order. Subgroups crash some Adreno compilers.
// A work-group has CREW threads. On a processor both are 1.

#define MEMBER ((int)get_local_id(0) % TEAM)
#define TEAM_INDEX (GROUP * (CREW / TEAM) + (int)get_local_id(0) / TEAM)
#define RUN 8  // partial results that one thread combines in the first round

// Every thread of the work-group must call it.
INLINE float combine(float value, int size, bool largest, local float *shared) {
#if CREW > 1
    const int member = get_local_id(0) % size, runs = size / RUN;
    local float *ours = shared + (int)get_local_id(0) - member;
    SYNC();
    ours[member] = value;
    SYNC();
    if (member < runs) {
        EACH(i, RUN - 1) {
            const float other = ours[member + (i + 1) * runs];
            value = largest ? fmax(value, other) : value + other;
        }
        ours[member] = value;
    }
    SYNC();
    value = ours[0];
    for (int i = 1; i < runs; i++) value = largest ? fmax(value, ours[i]) : value + ours[i];
#endif
    return value;
}

#define team_sum(value, shared) combine(value, TEAM, false, shared)
#define team_max(value, shared) combine(value, TEAM, true, shared)
#define crew_sum(value, shared) combine(value, CREW, false, shared)

INLINE float lane_sum(vec v) {
#if LANES == 16
    const float8 eight = v.lo + v.hi;
#else
    const float8 eight = v;
#endif
    const float4 four = eight.lo + eight.hi;
    return (four.x + four.y) + (four.z + four.w);
}

// `v` in the first `count` lanes and `other` in the rest.
INLINE vec first_lanes(vec v, int count, float other) {
#if LANES == 16
    const vec lane = (vec)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#else
    const vec lane = (vec)(0, 1, 2, 3, 4, 5, 6, 7);
#endif
    return lane < (float)count ? v : (vec)other;
}

// A variance that overflowed must give NaN, where rsqrt alone would give a harmless-looking zero.
INLINE float inverse_deviation(float variance, float epsilon) { return rsqrt(variance + epsilon) + variance * 0.0f; }
