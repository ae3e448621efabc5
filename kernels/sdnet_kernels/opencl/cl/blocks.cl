// Reads a quantised matrix, COLUMNS (4 or 8) of its output channels at a time. The host defines BLOCK_VALUES,
// BLOCK_BYTES, the type's name such as Q4_0, and any LEVELS that it has.
//
// It keeps the file's blocks, but a panel's channels take turns every two bytes: [panel][byte / 2][PANEL]. So one load
// brings the same two bytes of several channels, and one shift and mask gives two codes of each.
// After the panels comes an f32 multiplier for each channel.

#define RUN 32  // values of one channel that share their scales' place

typedef global const ushort *Block;
typedef JOIN(float, COLUMNS) floats;
typedef JOIN(int, COLUMNS) ints;
#if COLUMNS == 8
typedef uint4 Codes;
#define WORD_OF(codes, n) ((n) == 0 ? (codes).x : (n) == 1 ? (codes).y : (n) == 2 ? (codes).z : (codes).w)
#else
typedef uint2 Codes;
#define WORD_OF(codes, n) ((n) ? (codes).y : (codes).x)
#endif

#define PANEL_WORDS(depth) (CEIL_DIV(depth, BLOCK_VALUES) * (BLOCK_BYTES / 2) * PANEL)
#define COLUMNS_AT(w, column, depth) ((w) + (column) / PANEL * PANEL_WORDS(depth) + (column) % PANEL)
#define BLOCK_AT(w, k) ((w) + (uint)(k) / BLOCK_VALUES * (BLOCK_BYTES / 2 * PANEL))
#define RUN_AT(k) ((uint)(k) % BLOCK_VALUES / RUN)
#define MULTIPLIERS(w, column, columns, depth) \
    (*(global const floats *)((global const float *)((w) + CEIL_DIV(columns, PANEL) * PANEL_WORDS(depth)) + (column)))

#define TWO_BYTES(at) (*(global const Codes *)(block + (at) / 2 * PANEL))
#define BITS(at, shift, count) (TWO_BYTES(at) >> (shift) & ((1u << (count)) - 1) * 0x01010101u)
#define BYTE_OF(codes, which) (JOIN(convert_int, COLUMNS)(JOIN(as_ushort, COLUMNS)(codes)) >> (which) * 8 & 255)
#define BYTE(at) BYTE_OF(TWO_BYTES(at), (at) % 2)
#define HALF_AT(at) JOIN(vloada_half, COLUMNS)(0, (global const half *)(block + (at) / 2 * PANEL))
#define FLOATS JOIN(convert_float, COLUMNS)
#define AS_FLOATS JOIN(as_float, COLUMNS)
#define SHORT_AT(at) JOIN(convert_uint, COLUMNS)(JOIN(as_ushort, COLUMNS)(TWO_BYTES(at)))

// In the small types, byte i holds the values i and i + 16, and a word before them their fifth bits.
#define NIBBLES(start) BITS((start) + i % 16, i / 16 * 4, 4)
#define FIFTH_BIT(start, bit) (TWO_BYTES((start) + i / 16 * 2) >> (i % 16 + (bit)) & 0x00010001u)
#define FIFTH_BITS(start) (FIFTH_BIT(start, 0) << 4 | FIFTH_BIT(start, 1) << 12)
// In the K types, 32 bytes hold one field of several runs: the run picks the bits, and the value the byte.
#define FIELD(start, bits) BITS((start) + run / (8 / (bits)) * RUN + i, run % (8 / (bits)) * (bits), bits)
// Q4_K and Q5_K have sixteen 6-bit numbers in twelve bytes.
#define SIX_BITS(start, shift) \
    FLOATS(run < 4 ? BYTE((start) + run % 4) & 63 \
                   : (BYTE(12 + run % 4) >> (shift) & 15) | BYTE((start) + run % 4) >> 6 << 4)
#define SIXTEENTH (2 * run + i / 16)
// In the 4-bit float types, each 8 bytes hold 16 values.
#define FLOAT_NIBBLES BITS(4 + 8 * SIXTEENTH + i % 8, i / 8 % 2 * 4, 4)

INLINE floats widen_f8s(ints bytes, int from) {
    int each[COLUMNS];
    float values[COLUMNS];
    JOIN(vstore, COLUMNS)(bytes, 0, each);
    EACH(i, COLUMNS) values[i] = widen_f8(each[i], from);
    return JOIN(vload, COLUMNS)(0, values);
}

// Twice an E2M1 value is a whole number: 0, 1, 2, 3, 4, 6, 8 or 12, with a sign. This gives 16 plus that, in every byte.
INLINE Codes doubled_e2m1(Codes codes) {
    const Codes large = codes >> 2 & 0x01010101u, negative = codes >> 3 & 0x01010101u;
    const Codes size = (codes & 0x07070707u) + (codes & large * 3) + (large & codes & codes >> 1) * 2;
    return 0x10101010u + size - (size & negative * 15) * 2;
}

// A value is (code - ZERO) * STEP_SIZE + LEAST, or else LEVEL(code) * STEP_SIZE. MIDDLE is the code in the middle of the range.
#if Q4_0
#define CODES NIBBLES(2)
#define ZERO 8
#define STEP_SIZE HALF_AT(0)
#elif Q4_1
#define CODES NIBBLES(4)
#define MIDDLE 8
#define STEP_SIZE HALF_AT(0)
#define LEAST HALF_AT(2)
#elif Q5_0
#define CODES NIBBLES(6) | FIFTH_BITS(2)
#define ZERO 16
#define STEP_SIZE HALF_AT(0)
#elif Q5_1
#define CODES NIBBLES(8) | FIFTH_BITS(4)
#define MIDDLE 16
#define STEP_SIZE HALF_AT(0)
#define LEAST HALF_AT(2)
#elif Q8_0
#define CODES TWO_BYTES(2 + i) ^ 0x80808080u
#define ZERO 128
#define STEP_SIZE HALF_AT(0)
#elif Q2_K
#define CODES FIELD(16, 2)
#define MIDDLE 2
#define STEP_SIZE HALF_AT(80) * FLOATS(BYTE(SIXTEENTH) & 15)
#define LEAST -HALF_AT(82) * FLOATS(BYTE(SIXTEENTH) >> 4)
#elif Q3_K
#define CODES FIELD(32, 2) | FIELD(0, 1) << 2
#define ZERO 4
#define STEP_SIZE \
    HALF_AT(108) * FLOATS(((BYTE(96 + SIXTEENTH % 8) >> (int)(run / 4 * 4) & 15) | \
                           (BYTE(104 + SIXTEENTH % 4) >> (int)(run / 2 * 2) & 3) << 4) - 32)
#elif Q4_K || Q5_K
#if Q4_K
#define CODES FIELD(16, 4)
#define MIDDLE 8
#else
#define CODES FIELD(48, 4) | FIELD(16, 1) << 4
#define MIDDLE 16
#endif
#define STEP_SIZE HALF_AT(0) * SIX_BITS(4, 0)
#define LEAST -HALF_AT(2) * SIX_BITS(8, 4)
#elif Q6_K
#define CODES BITS(run / 4 * 64 + run % 2 * RUN + i, run / 2 % 2 * 4, 4) | FIELD(128, 2) << 4
#define ZERO 32
#define STEP_SIZE HALF_AT(208) * FLOATS((BYTE(192 + SIXTEENTH) ^ 128) - 128)
#elif NVFP4
#define CODES doubled_e2m1(FLOAT_NIBBLES)
#define ZERO 16
#define STEP_SIZE widen_f8s(BYTE(SIXTEENTH), FROM_F8E4M3) * 0.5f
#elif NF4 || FP4
// It picks by one bit at a time, since a card reads a constant table one address at a time.
INLINE floats level_of(ints codes) {
    const float levels[16] = {LEVELS};
    floats picked[16];
    EACH(n, 16) picked[n] = levels[n];
    EACH(bit, 4) EACH(n, 8) if (n < 8 >> bit) picked[n] = select(picked[2 * n], picked[2 * n + 1], codes << (31 - bit));
    return picked[0];
}
#define CODES FLOAT_NIBBLES
#define LEVEL level_of
#define STEP_SIZE AS_FLOATS(SHORT_AT(0) | SHORT_AT(2) << 16)
#elif MXFP8
#define CODES TWO_BYTES(2 + run * RUN + i)
#define LEVEL(codes) widen_f8s(codes, FROM_F8E4M3)
#define STEP_SIZE AS_FLOATS(BYTE(run) << 23)
#elif F8E4M3
#define CODES TWO_BYTES(i)
#define LEVEL(codes) widen_f8s(codes, FROM_F8E4M3)
#define STEP_SIZE (floats)1
#elif F8E5M2
#define CODES TWO_BYTES(i)
#define LEVEL(codes) widen_f8s(codes, FROM_F8E5M2)
#define STEP_SIZE (floats)1
#else  // int8
#define CODES TWO_BYTES(i) ^ 0x80808080u
#define ZERO 128
#define STEP_SIZE (floats)1
#endif

#ifdef LEAST
#define ZERO 0
#define HAS_LEAST 1
#else
#define MIDDLE ZERO
#define LEAST (floats)0
#define HAS_LEAST 0
#endif

typedef struct {
    floats step, least;
} Range;

// The codes of a run's values i and i + 1, as two bytes for each channel. i is even.
INLINE Codes codes_at(Block block, uint run, uint i) { return CODES; }

INLINE Range range_at(Block block, uint run, uint i) {
    const Range range = {STEP_SIZE, LEAST};
    return range;
}

// `which` picks the first or the second of each channel's codes.
INLINE floats values_of(Codes codes, int which, Range range) {
#ifdef LEVEL
    return LEVEL(BYTE_OF(codes, which)) * range.step;
#elif HAS_LEAST
    return FLOATS(BYTE_OF(codes, which)) * range.step + range.least;
#else
    return FLOATS(BYTE_OF(codes, which) - ZERO) * range.step;
#endif
}

INLINE Range scaled(Range range, floats multipliers) {
    range.step *= multipliers;
    range.least *= multipliers;
    return range;
}
