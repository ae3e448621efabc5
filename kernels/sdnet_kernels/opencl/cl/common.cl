// Comes before every program. The host defines:
//   ACT, WEIGHT   how activations and weights are stored: f16, f32 or (weights only) bf16
//   LANES         the width of `vec`
//   WHOLE         1 promises that every `load` and `store` is of a whole, aligned vector
//   ON_CPU        1 on a processor
//   HALF_TYPES    1 if real and real2 name half-precision types that round to nearest

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(words) _Pragma(#words)
#define UNROLLED(times) PRAGMA(unroll times)
#ifndef EACH
#define EACH(i, count) PRAGMA(unroll) for (int i = 0; i < (count); i++)
#endif
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define FOUR_OF(from, i) (float4)(from[4 * (i)], from[4 * (i) + 1], from[4 * (i) + 2], from[4 * (i) + 3])
#define SPREAD(type, to, at, from) \
    { \
        const type four = from; \
        to[at] = four.x; \
        to[at + 1] = four.y; \
        to[at + 2] = four.z; \
        to[at + 3] = four.w; \
    }
#define LOG2_E 1.4426950409f

// Weights lie in panels of this many output channels: [panel][depth][PANEL].
#define PANEL 32

// A tensor is a buffer and a byte offset, because drivers ask for more alignment of sub-buffers than regions have.
#define IN(name) global const uchar *restrict name##_buffer, uint name##_at
#define OUT(name) global uchar *restrict name##_buffer, uint name##_at
#define READ(type, name) global const type *name = (global const type *)(name##_buffer + name##_at)
#define WRITE(type, name) global type *name = (global type *)(name##_buffer + name##_at)

// Every grid has one dimension and begins at `first`, so the host can cut any kernel into short launches.
#define GRID int first, int end
#define TAKE_ITEM(name) \
    const int name = first + (int)get_global_id(0); \
    if (name >= end) return
#define GROUP (first + (int)get_group_id(0))
#define GROUP_OF(size) __attribute__((reqd_work_group_size(size, 1, 1)))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

#define type_f32 float
#define type_f16 half
#define type_bf16 ushort
#define act JOIN(type_, ACT)
#define weight JOIN(type_, WEIGHT)
typedef JOIN(float, LANES) vec;
#define vec_from JOIN(vload, LANES)
#define vec_into JOIN(vstore, LANES)

#define get1_f32(p) (*(p))
#define get1_f16(p) vload_half(0, p)
#define get1_bf16(p) as_float((uint) * (p) << 16)
#define put1_f32(p, v) (*(p) = (v))
#define put1_f16(p, v) vstore_half_rte(v, 0, p)

// `fetch` starts an aligned load and `widen` first uses it, so a kernel can put work between the two.
typedef vec raw_f32;
#define fetch_f32(p) (*(global const vec *)(p))
#define widen_f32(r) (r)
#define put_f32(p, v) (*(global vec *)(p) = (v))

typedef JOIN(ushort, LANES) raw_bf16;
#define fetch_bf16(p) (*(global const raw_bf16 *)(p))
#define widen_bf16(r) JOIN(as_float, LANES)(JOIN(convert_uint, LANES)(r) << 16)

#if HALF_TYPES
// NVIDIA's library has no functions of half types, so they are moved as words and converted by casts.
INLINE real2 as_pair(uint word) {
    union {
        uint word;
        real2 pair;
    } u;
    u.word = word;
    return u.pair;
}
INLINE uint as_word(real2 pair) {
    union {
        uint word;
        real2 pair;
    } u;
    u.pair = pair;
    return u.word;
}
INLINE float2 unpack(uint word) {
    const real2 pair = as_pair(word);
    return (float2)((float)pair.x, (float)pair.y);
}
INLINE uint pack(float2 v) { return as_word((real2)((real)v.x, (real)v.y)); }

// Four pairs, each of one value from either quartet.
INLINE uint4 interleave(uint2 first, uint2 second) {
    const real2 a = as_pair(first.x), b = as_pair(first.y), c = as_pair(second.x), d = as_pair(second.y);
    return (uint4)(as_word((real2)(a.x, c.x)), as_word((real2)(a.y, c.y)), as_word((real2)(b.x, d.x)),
                   as_word((real2)(b.y, d.y)));
}
#endif

#if HALF_TYPES && LANES <= 8
#if LANES == 2
typedef uint raw_f16;
#define widen_f16 unpack
#define narrow pack
#elif LANES == 4
typedef uint2 raw_f16;
INLINE vec widen_f16(uint2 r) { return (vec)(unpack(r.x), unpack(r.y)); }
INLINE uint2 narrow(vec v) { return (uint2)(pack(v.lo), pack(v.hi)); }
#else
typedef uint4 raw_f16;
INLINE vec widen_f16(uint4 r) { return (vec)(unpack(r.x), unpack(r.y), unpack(r.z), unpack(r.w)); }
INLINE uint4 narrow(vec v) { return (uint4)(pack(v.s01), pack(v.s23), pack(v.s45), pack(v.s67)); }
#endif
#define fetch_f16(p) (*(global const raw_f16 *)(p))
#define put_f16(p, v) (*(global raw_f16 *)(p) = narrow(v))
#else
typedef vec raw_f16;
#define fetch_f16(p) JOIN(vloada_half, LANES)(0, p)
#define widen_f16(r) (r)
#define put_f16(p, v) JOIN(JOIN(vstorea_half, LANES), _rte)(v, 0, p)
#endif

#define raw_act JOIN(raw_, ACT)
#define fetch_act JOIN(fetch_, ACT)
#define widen_act JOIN(widen_, ACT)
#define get_act(p) widen_act(fetch_act(p))
#define put_act JOIN(put_, ACT)
#define get1_act JOIN(get1_, ACT)
#define put1_act JOIN(put1_, ACT)
#define raw_weight JOIN(raw_, WEIGHT)
#define fetch_weight JOIN(fetch_, WEIGHT)
#define widen_weight JOIN(widen_, WEIGHT)
#define get_weight(p) widen_weight(fetch_weight(p))

// Up to `count` activations from any index of a region on. Missing lanes read as zero.
INLINE vec load(global const act *p, int at, int count) {
    if (WHOLE || (count >= LANES && at % LANES == 0)) return get_act(p + at);
    float lanes[LANES];
#if ON_CPU
    vec_into((vec)0, 0, lanes);
    UNROLLED(1) for (int i = 0; i < min(count, LANES); i++) lanes[i] = get1_act(p + at + i);
#else
    EACH(i, LANES) lanes[i] = i < count ? get1_act(p + at + i) : 0;
#endif
    return vec_from(0, lanes);
}

INLINE void store(global act *p, int at, int count, vec v) {
    if (WHOLE || (count >= LANES && at % LANES == 0)) {
        put_act(p + at, v);
        return;
    }
    float lanes[LANES];
    vec_into(v, 0, lanes);
#if ON_CPU
    UNROLLED(1) for (int i = 0; i < min(count, LANES); i++) put1_act(p + at + i, lanes[i]);
#else
    EACH(i, LANES)
        if (i < count) put1_act(p + at + i, lanes[i]);
#endif
}

#if ON_CPU
// The drivers' own exp2 is a call for each lane. Comparisons rather than clamp(), so that NaN stays NaN.
INLINE vec power_of_two(vec x) {
    x = x < -126.0f ? (vec)-126.0f : x;
    x = x > 126.0f ? (vec)126.0f : x;
    const vec shifted = x + 12582912.0f;  // leaves the nearest integer in the lowest bits
    const vec f = x - (shifted - 12582912.0f);
    const vec series =
        1.0f + f * (0.69314718f +
                    f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * (0.00133336f + f * 0.00015404f)))));
    return series * JOIN(as_float, LANES)((JOIN(as_uint, LANES)(shifted) + 127u) << 23);
}
#define reciprocal(x) (1.0f / (x))
#else
#define power_of_two native_exp2
#define reciprocal native_recip
#endif

INLINE vec sigmoid(vec x) { return reciprocal(1.0f + power_of_two(x * -LOG2_E)); }

// The normal distribution's tail by Abramowitz and Stegun 26.2.17, which is right to 1e-7 and has no branch.
INLINE vec gelu(vec x) {
    const vec t = reciprocal(1.0f + 0.2316419f * fabs(x));
    const vec series =
        t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const vec tail = 0.3989422804f * series * power_of_two(x * x * (-0.5f * LOG2_E));
    return x * (x > 0.0f ? 1.0f - tail : tail);
}

// In the order of sdnet_proto.ops.ACTIVATIONS.
enum { NO_ACTIVATION, SILU, GELU, QUICK_GELU, RELU, TANH, GELU_TANH };

INLINE vec activate(vec x, int kind) {
    if (kind == NO_ACTIVATION) return x;
    if (kind == GELU) return gelu(x);
    if (kind == RELU) return x < 0.0f ? x * 0.0f : x;  // an overflow to -inf must not pass for zero
    const vec s = sigmoid(x * (kind == SILU ? 1.0f : kind == QUICK_GELU ? 1.702f : 2.0f));
    return kind == TANH ? 2.0f * s - 1.0f : x * s;
}
