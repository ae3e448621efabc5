// Operations that only move or map values. An item takes four channels of one row.

// Declares the named inputs, `out` and `width`.
#macro tensors(inputs)
#for name in inputs.split()
${input(name, ACT, ALIGNED_READS)}
#endfor
${output("out", ACT, ALIGNED_WRITES)}
${numbers("width")}
#endmacro

#macro each_chunk()
${each_item()}
    let across = ceil_div(p.width, 4);
    let row = item / across;
    let channel = (item - row * across) * 4;
    let count = p.width - channel;
    let at = row * p.width + channel;
#endmacro

// activation(x * factor + offset), then plus y or times y's one value. Each `y_rows` rows share a row of y.
#macro map()
${tensors("x y")}
${numbers("factor offset", "f32")}
${numbers("activation with_y y_rows")}
const MAP_ADD = 1u;
const MAP_MULTIPLY = 2u;
${each_chunk()}
    var v = x_load(at, count) * p.factor + p.offset;
    if (p.activation == GELU_TANH) {
        v *= sigmoid(1.5957691216 * (v + 0.044715 * v * v * v));
    } else {
        v = activate(v, p.activation);
    }
    if (p.with_y == MAP_ADD) { v += y_load(row / p.y_rows * p.width + channel, count); }
    if (p.with_y == MAP_MULTIPLY) { v *= y_one(0); }
    out_store(at, count, v);
}
#endmacro

#macro geglu()
${tensors("x")}
${each_chunk()}
    let start = 2 * row * p.width + channel;
    out_store(at, count, x_load(start, count) * gelu(x_load(start + p.width, count)));
}
#endmacro

#macro glu()
${tensors("x y")}
${numbers("swish")}
${numbers("factor", "f32")}
${each_chunk()}
    let gate = x_load(at, count);
    let opening = select(sigmoid(gate), gate * sigmoid(gate), p.swish != 0);
    out_store(at, count, opening * y_load(at, count) * p.factor);
}
#endmacro

// Each `gate_rows` rows share a row of the gate.
#macro gated_add()
${tensors("x y gate")}
${numbers("gate_rows")}
${each_chunk()}
    out_store(at, count, x_load(at, count) + y_load(at, count) * gate_load(row / p.gate_rows * p.width + channel, count));
}
#endmacro

// Copies a view of four axes out of each `unit` values. The last axis is `width` long, and the others count the rows.
#macro rearrange()
${tensors("x")}
${numbers("unit start n0 n1 n2 s0 s1 s2 s3")}
${each_chunk()}
    let middle = row / p.n2;
    let outer = middle / p.n1;
    let start = outer / p.n0 * p.unit + p.start + outer % p.n0 * p.s0 + middle % p.n1 * p.s1 + row % p.n2 * p.s2 + channel * p.s3;
    var v = floats();
    if (p.s3 == 1) {
        v = x_load(start, count);
    } else {
        for (var i = 0u; i < min(count, 4); i++) { v[i] = x_one(start + i * p.s3); }
    }
    out_store(at, count, v);
}
#endmacro

#macro copy_rows()
${tensors("x")}
${numbers("x_start x_pitch out_start out_pitch")}
${each_chunk()}
    out_store(p.out_start + row * p.out_pitch + channel, count, x_load(p.x_start + row * p.x_pitch + channel, count));
}
#endmacro

// Writes each output pixel's taps side by side, and zeros up to `width`. With one tap, it upsamples.
#macro gather_taps()
${tensors("x")}
${numbers("first_pixel")}
${window_parameters()}
fn source_of(corner: vec3u, column: u32) -> u32 {
    let tap = column / p.channels;
    let pixel = tap_at(corner, tap);
    return select(pixel + column - tap * p.channels, PADDING, (pixel == PADDING) | (tap >= p.size * p.size));
}
${each_chunk()}
    let corner = corner_of(p.first_pixel + row);
    var v = floats();
#for i in range(1 if ALIGNED_READS else 4)
    let source${i} = source_of(corner, channel + ${i});
    if (source${i} != PADDING) { ${"v = x_get" if ALIGNED_READS else "v[%d] = x_one" % i}(source${i}); }
#endfor
    out_store(at, count, v);
}
#endmacro
