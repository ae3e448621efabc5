// Only compiled, to see whether the driver takes a prelude of integer dot products.
kernel void dot_trial(global uint *words) { words[0] = dot_bytes(words[1], words[2], words[3]); }
