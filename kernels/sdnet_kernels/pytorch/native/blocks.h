// Decodes blocks a run of 32 values at a time. The host defines BLOCK_VALUES, BLOCK_BYTES, the type's name such as Q4_0,
// its LEVELS, and BF16 if activations are stored so.

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define RUN 32
#define INLINE static inline __attribute__((always_inline))
#define VECTOR(name, type, count) typedef type name __attribute__((vector_size(sizeof(type) * (count)), aligned(1), may_alias))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

VECTOR(Bytes, uint8_t, 16);
VECTOR(ByteHalves, uint64_t, 2);
VECTOR(EightFloats, float, 8);
VECTOR(EightInts, int32_t, 8);

#if BF16
typedef uint16_t act;
INLINE float widened(act value) {
    return (union { uint32_t bits; float value; }){(uint32_t)value << 16}.value;
}
INLINE act narrowed(float value) {
    const uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
    return (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float act;
#define widened(value) (value)
#define narrowed(value) (value)
#endif

// A value is (code - ZERO) * step + least, or else its code's level times the step. Each 16 codes have their own step and least.
typedef struct {
    union {
        Bytes sixteens[2];
        uint8_t bytes[RUN];
        uint32_t words[RUN / 4];
    } codes;
    float step[2], least[2];
} Run;

INLINE float half_at(const uint8_t *bytes) {
    uint16_t bits;
    memcpy(&bits, bytes, 2);
    return _cvtsh_ss(bits);
}

INLINE Bytes fifth_bits(const uint8_t *two) {
    const Bytes spread = __builtin_shuffle(*(const Bytes *)two, (Bytes){0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1});
    return (Bytes)((spread & (Bytes){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128}) != 0) & 16;
}

// In the 4-bit float types, each 8 bytes hold 16 values.
INLINE Bytes float_nibbles(const uint8_t *eight) {
    uint64_t pairs;
    memcpy(&pairs, eight, 8);
    return (Bytes)(ByteHalves){pairs, pairs >> 4} & 15;
}

// An E4M3 byte becomes a half by moving its fields and correcting the exponent's bias.
#define E4M3_AS_HALF(bits) (((bits) & 127) << 7 | ((bits) & 128) << 8)
#define E4M3_FACTOR 256

INLINE EightFloats levels_of(const uint8_t *eight) {
    const __m128i bytes = _mm_loadl_epi64((const __m128i *)eight);
    const EightInts codes = (EightInts)_mm256_cvtepu8_epi32(bytes);
    if (MXFP8) {
        const __v8hu bits = (__v8hu)_mm_cvtepu8_epi16(bytes);
        const EightFloats values = _mm256_cvtph_ps((__m128i)E4M3_AS_HALF(bits)) * E4M3_FACTOR;
        return (EightFloats)((EightInts)values | (codes & 127) == 127);  // all ones is NaN
    }
    static const float levels[16] = {LEVELS};
    return __builtin_shuffle(*(const EightFloats *)levels, *(const EightFloats *)(levels + 8), codes);
}

#define BYTES(at) (*(const Bytes *)(block + (at)))
#define HALF(at) half_at(block + (at))
// In the small types, byte i holds the values i and i + 16, and a word before them their fifth bits.
#define NIBBLES(start) (BYTES(start) >> 4 * part & 15)
// In the K types, 32 bytes hold one field of several runs: the run picks the bits, and the value the byte.
#define FIELD(start, bits) (BYTES((start) + run / (8 / (bits)) * RUN + 16 * part) >> run % (8 / (bits)) * (bits) & (1 << (bits)) - 1)
#define SIX_BITS(start, shift) \
    (run < 4 ? block[(start) + run] & 63 : (block[8 + run] >> (shift) & 15) | block[(start) + run - 4] >> 6 << 4)

#define ZERO (Q4_0 ? 8 : Q5_0 ? 16 : Q8_0 ? 128 : Q3_K ? 4 : Q6_K ? 32 : 0)

// The `nth` run of a row.
INLINE Run decode(const uint8_t *row, unsigned nth) {
    const uint8_t *block = row + nth / (BLOCK_VALUES / RUN) * BLOCK_BYTES;
    const int run = nth % (BLOCK_VALUES / RUN);
    Run found;
#pragma GCC unroll 2
    for (int part = 0; part < 2; part++) {
        const int sixteenth = 2 * run + part;
        Bytes codes;
        float step, least = 0;
        if (Q4_0) {
            codes = NIBBLES(2), step = HALF(0);
        } else if (Q4_1) {
            codes = NIBBLES(4), step = HALF(0), least = HALF(2);
        } else if (Q5_0) {
            codes = NIBBLES(6) | fifth_bits(block + 2 + 2 * part), step = HALF(0);
        } else if (Q5_1) {
            codes = NIBBLES(8) | fifth_bits(block + 4 + 2 * part), step = HALF(0), least = HALF(2);
        } else if (Q8_0) {
            codes = BYTES(2 + 16 * part) ^ 128, step = HALF(0);
        } else if (Q2_K) {
            codes = FIELD(16, 2), step = HALF(80) * (block[sixteenth] & 15), least = -HALF(82) * (block[sixteenth] >> 4);
        } else if (Q3_K) {
            const int low = block[96 + sixteenth % 8] >> run / 4 * 4, high = block[104 + sixteenth % 4] >> run / 2 * 2;
            codes = FIELD(32, 2) | FIELD(0, 1) << 2, step = HALF(108) * (((low & 15) | (high & 3) << 4) - 32);
        } else if (Q6_K) {
            codes = (BYTES(run / 4 * 64 + run % 2 * RUN + 16 * part) >> run / 2 % 2 * 4 & 15) | FIELD(128, 2) << 4;
            step = HALF(208) * (int8_t)block[192 + sixteenth];
        } else if (NVFP4) {
            codes = float_nibbles(block + 4 + 8 * sixteenth), step = _cvtsh_ss(E4M3_AS_HALF(block[sixteenth])) * E4M3_FACTOR;
        } else if (NF4 || FP4) {
            codes = float_nibbles(block + 4 + 8 * sixteenth), memcpy(&step, block, 4);
        } else if (MXFP8) {
            codes = BYTES(2 + 16 * sixteenth), memcpy(&step, &(uint32_t){(uint32_t)block[run] << 23}, 4);
        } else {
            codes = Q4_K ? FIELD(16, 4) : FIELD(48, 4) | FIELD(16, 1) << 4;
            step = HALF(0) * SIX_BITS(4, 0), least = -HALF(2) * SIX_BITS(8, 4);
        }
        found.codes.sixteens[part] = codes, found.step[part] = step, found.least[part] = least;
    }
    return found;
}

INLINE void expand_run(const uint8_t *row, unsigned nth, float multiplier, act *restrict out) {
    const Run run = decode(row, nth);
#if NVFP4 || NF4 || FP4 || MXFP8
    float values[RUN];
    for (int i = 0; i < RUN; i += 8) *(EightFloats *)(values + i) = levels_of(run.codes.bytes + i) * run.step[i / 16];
#pragma omp simd
    for (int i = 0; i < RUN; i++) out[i] = narrowed(values[i] * multiplier);
#else
    for (int part = 0; part < 2; part++)
#pragma omp simd
        for (int i = 16 * part; i < 16 * part + 16; i++)
            out[i] = narrowed(((run.codes.bytes[i] - ZERO) * run.step[part] + run.least[part]) * multiplier);
#endif
}
