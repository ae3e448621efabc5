// A linear layer straight from a quantised matrix, for phones: no workgroup memory and no barrier. A thread decodes four
// channels in its registers, and multiplies OWN_M rows by them.
//
// Neighbouring threads take neighbouring channels, so a wave reads whole lines of codes and shares each value of x.
// With HALF_MATH a half sum takes in 16 products, and then moves into an f32 one.

#set quartet = "vec4h" if HALF_MATH else "floats"
#set total = "recent" if HALF_MATH else "sum"

#macro product()
${input("x", ACT, true)}
${quantised_matrix()}
${product_parameters()}
#if HALF_MATH
// A code in the lowest bits of 1024.0 is 1024 plus that code, so four become halves with no conversion.
fn centred(codes: vec2u, which: u32) -> vec4h {
    return as_quartet(((codes >> vec2u(8 * which)) & vec2u(0x00ff00ff)) | vec2u(0x64006400)) - ${1024 + MIDDLE}h;
}
#endif
${each_place()}
    let own = columns_at(column0, p.depth);
    let factors = multipliers(column0, p.columns, p.depth);
#for m in range(OWN_M)
    let x_from${m} = min(row0 + ${m}, p.rows - 1) * p.depth;
#endfor
    ${zero_sums(OWN_M, 1)}

    let stop = depth_end(slice);
    for (var k = slice * p.slice_depth; k < stop; k += 16) {
        let block = block_at(own, k);
        let range = scaled(range_at(block, run_at(k), k % 32), factors);
#if HALF_MATH
        let unit = vec4h(range.unit);
        let middle = vec4h(${"range.least + %d * range.unit" % MIDDLE if HAS_LEAST else ""});
#for m in range(OWN_M)
        var recent_${m}_0 = vec4h();
#endfor
#endif
#for i in range(16)
#if i % 4 == 0
#for m in range(OWN_M)
        let a${i // 4}_${m} = ${"as_quartet(x_raw" if HALF_MATH else "(x_get"}(x_from${m} + k + ${i}));
#endfor
#endif
#if i % 2 == 0
        let codes${i // 2} = codes_at(block, run_at(k), (k & 16) + ${i});
#endif
#if HALF_MATH and LINEAR
        let b${i} = fma(centred(codes${i // 2}, ${i % 2}), unit, middle);
#else
        let b${i} = ${quartet}(values_of(codes${i // 2}, ${i % 2}, range));
#endif
#for m in range(OWN_M)
        ${total}_${m}_0 = fma(${quartet}(a${i // 4}_${m}[${i % 4}]), b${i}, ${total}_${m}_0);
#endfor
#endfor
#for m in range(OWN_M if HALF_MATH else 0)
        sum_${m}_0 += floats(recent_${m}_0);
#endfor
    }

    ${finish_place()}
}
#endmacro
