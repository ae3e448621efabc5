// Reads a quantised matrix `w`, four of its output channels at a time. The host defines BLOCK_VALUES, BLOCK_BYTES, the
// type's name such as Q4_0, and any LEVELS that it has.
//
// It keeps the file's blocks, but a panel's channels take turns every two bytes: [panel][byte / 2][PANEL]. So one load
// brings the same two bytes of four channels, and one shift and mask gives two codes of each. Places count such loads.
// After the panels comes an f32 multiplier for each channel.
//
// A run is 32 values of one channel, which share their scales' place. A value is (code - ZERO) * unit + least, and MIDDLE
// is the code in the middle of the range. In the types that are not LINEAR, a value is its code's level times the unit.

#set LINEAR = not (NF4 or FP4 or MXFP8 or F8E4M3 or F8E5M2)
#set HAS_LEAST = Q4_1 or Q5_1 or Q2_K or Q4_K or Q5_K
#set MIDDLE = 2 if Q2_K else 4 if Q3_K else 8 if Q4_0 or Q4_1 or Q4_K else 16 if Q5_0 or Q5_1 or Q5_K or NVFP4 else 32 if Q6_K else 128
#set ZERO = 0 if HAS_LEAST else MIDDLE

struct Range { unit: floats, least: floats }

#macro quantised_matrix()
${buffer("w", 2, "weight")}
fn panel_loads(depth: u32) -> u32 { return ceil_div(depth, ${BLOCK_VALUES}) * ${BLOCK_BYTES // 2 * 8}; }
fn columns_at(column: u32, depth: u32) -> u32 { return column / ${PANEL} * panel_loads(depth) + column % ${PANEL} / 4; }
fn block_at(columns: u32, k: u32) -> u32 { return columns + k / ${BLOCK_VALUES} * ${BLOCK_BYTES // 2 * 8}; }
fn run_at(k: u32) -> u32 { return k % ${BLOCK_VALUES} / 32; }
fn multipliers(column: u32, columns: u32, depth: u32) -> floats {
    let at = ceil_div(columns, ${PANEL}) * panel_loads(depth) + column / 2;
    return bitcast<floats>(vec4u(w_words(at), w_words(at + 1)));
}

fn two_bytes(block: u32, at: u32) -> vec2u { return w_words(block + at / 2 * 8); }
fn bits_at(block: u32, at: u32, shift: u32, count: u32) -> vec2u {
    return (two_bytes(block, at) >> vec2u(shift)) & vec2u(((1u << count) - 1) * 0x01010101);
}
fn byte_of(codes: vec2u, which: u32) -> vec4u { return (codes.xxyy >> (vec4u(0, 16, 0, 16) + which * 8)) & vec4u(255); }
fn byte_at(block: u32, at: u32) -> vec4u { return byte_of(two_bytes(block, at), at % 2); }
fn half_at(block: u32, at: u32) -> floats {
    let words = two_bytes(block, at);
    return floats(unpack2x16float(words.x), unpack2x16float(words.y));
}

// In the small types, byte i holds the values i and i + 16, and a word before them their fifth bits.
fn nibbles(block: u32, start: u32, i: u32) -> vec2u { return bits_at(block, start + i % 16, i / 16 * 4, 4); }
fn fifth_bits(block: u32, start: u32, i: u32) -> vec2u {
    let bits = two_bytes(block, start + i / 16 * 2) >> vec2u(i % 16);
    return ((bits & vec2u(0x00010001)) << vec2u(4)) | ((bits & vec2u(0x00020002)) << vec2u(11));
}
// In the K types, 32 bytes hold one field of several runs: the run picks the bits, and the value the byte.
fn field(block: u32, start: u32, count: u32, run: u32, i: u32) -> vec2u {
    return bits_at(block, start + run / (8 / count) * 32 + i, run % (8 / count) * count, count);
}
// Q4_K and Q5_K have sixteen 6-bit numbers in twelve bytes.
fn six_bits(block: u32, start: u32, shift: u32, run: u32) -> floats {
    let own = byte_at(block, start + run % 4);
    let joined = ((byte_at(block, 12 + run % 4) >> vec4u(shift)) & vec4u(15)) | ((own >> vec4u(6)) << vec4u(4));
    return floats(select(joined, own & vec4u(63), run < 4));
}
// In the 4-bit float types, each 8 bytes hold 16 values.
fn float_nibbles(block: u32, run: u32, i: u32) -> vec2u {
    return bits_at(block, 4 + 16 * run + i / 16 * 8 + i % 8, i / 8 % 2 * 4, 4);
}
// Twice an E2M1 value is a whole number: 0, 1, 2, 3, 4, 6, 8 or 12, with a sign. This gives 16 plus that, in every byte.
fn doubled_e2m1(codes: vec2u) -> vec2u {
    let large = (codes >> vec2u(2)) & vec2u(0x01010101);
    let negative = (codes >> vec2u(3)) & vec2u(0x01010101);
    let size = (codes & vec2u(0x07070707)) + (codes & (large * 3)) + (large & codes & (codes >> vec2u(1))) * 2;
    return vec2u(0x10101010) + size - (size & (negative * 15)) * 2;
}
fn widen_f8s(bytes: vec4u, kind: u32) -> floats {
    return floats(widen_f8(bytes.x, kind), widen_f8(bytes.y, kind), widen_f8(bytes.z, kind), widen_f8(bytes.w, kind));
}

// The codes of a run's values i and i + 1, as two bytes for each channel. i is even.
fn codes_at(block: u32, run: u32, i: u32) -> vec2u {
#if Q4_0 or Q4_1
    return nibbles(block, ${2 if Q4_0 else 4}, i);
#elif Q5_0 or Q5_1
    return nibbles(block, ${6 if Q5_0 else 8}, i) | fifth_bits(block, ${2 if Q5_0 else 4}, i);
#elif Q2_K
    return field(block, 16, 2, run, i);
#elif Q3_K
    return field(block, 32, 2, run, i) | (field(block, 0, 1, run, i) << vec2u(2));
#elif Q4_K
    return field(block, 16, 4, run, i);
#elif Q5_K
    return field(block, 48, 4, run, i) | (field(block, 16, 1, run, i) << vec2u(4));
#elif Q6_K
    return bits_at(block, run / 4 * 64 + run % 2 * 32 + i, run / 2 % 2 * 4, 4) | (field(block, 128, 2, run, i) << vec2u(4));
#elif NVFP4
    return doubled_e2m1(float_nibbles(block, run, i));
#elif NF4 or FP4
    return float_nibbles(block, run, i);
#elif MXFP8
    return two_bytes(block, 2 + run * 32 + i);
#elif F8E4M3 or F8E5M2
    return two_bytes(block, i);
#else
    return two_bytes(block, ${2 if Q8_0 else 0} + i) ^ vec2u(0x80808080);
#endif
}

fn range_at(block: u32, run: u32, i: u32) -> Range {
    let sixteenth = 2 * run + i / 16;
#if Q4_0 or Q5_0 or Q8_0
    return Range(half_at(block, 0), floats());
#elif Q4_1 or Q5_1
    return Range(half_at(block, 0), half_at(block, 2));
#elif Q2_K
    let both = byte_at(block, sixteenth);
    return Range(half_at(block, 80) * floats(both & vec4u(15)), -half_at(block, 82) * floats(both >> vec4u(4)));
#elif Q3_K
    let low = (byte_at(block, 96 + sixteenth % 8) >> vec4u(run / 4 * 4)) & vec4u(15);
    let high = (byte_at(block, 104 + sixteenth % 4) >> vec4u(run / 2 * 2)) & vec4u(3);
    return Range(half_at(block, 108) * (floats(low | (high << vec4u(4))) - 32), floats());
#elif Q4_K or Q5_K
    return Range(half_at(block, 0) * six_bits(block, 4, 0, run), -half_at(block, 2) * six_bits(block, 8, 4, run));
#elif Q6_K
    return Range(half_at(block, 208) * (floats(byte_at(block, 192 + sixteenth) ^ vec4u(128)) - 128), floats());
#elif NVFP4
    return Range(widen_f8s(byte_at(block, sixteenth), FROM_F8E4M3) * 0.5, floats());
#elif NF4 or FP4
    let low = byte_at(block, 0) | (byte_at(block, 1) << vec4u(8));
    let high = byte_at(block, 2) | (byte_at(block, 3) << vec4u(8));
    return Range(bitcast<floats>(low | (high << vec4u(16))), floats());
#elif MXFP8
    return Range(bitcast<floats>(byte_at(block, run) << vec4u(23)), floats());
#else
    return Range(floats(1), floats());
#endif
}

// `which` picks the first or the second of each channel's codes.
fn values_of(codes: vec2u, which: u32, range: Range) -> floats {
    let bytes = byte_of(codes, which);
#if NF4 or FP4
    // It picks by one bit at a time, since an array with a varying index would lie in memory.
#for level in LEVELS.split(",")
    let picked0_${loop.index0} = floats(${level});
#endfor
#for bit in range(4)
#for n in range(8 // 2 ** bit)
    let picked${bit + 1}_${n} = select(picked${bit}_${2 * n}, picked${bit}_${2 * n + 1}, (bytes & vec4u(${2 ** bit})) != vec4u());
#endfor
#endfor
    return picked4_0 * range.unit;
#elif not LINEAR
    return widen_f8s(bytes, ${"FROM_F8E5M2" if F8E5M2 else "FROM_F8E4M3"}) * range.unit;
#elif HAS_LEAST
    return floats(bytes) * range.unit + range.least;
#else
    return floats(vec4i(bytes) - ${ZERO}) * range.unit;
#endif
}

fn scaled(range: Range, factors: floats) -> Range { return Range(range.unit * factors, range.least * factors); }
#endmacro
