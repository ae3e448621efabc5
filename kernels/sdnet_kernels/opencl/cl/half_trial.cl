// Compiles only where the half types can be used.

kernel void half_trial(global uint *words) { words[0] = as_word(as_pair(words[1]) * as_pair(pack(unpack(words[2])))); }
