// The grid of the products that read quantised blocks in registers. A thread has OWN_M rows by COLUMNS channels.
// WAVE neighbours lie side by side, and BUNDLE such lines below each other.

#define TAKE_PLACE(item) \
    const uint waves = CEIL_DIV(columns, WAVE * COLUMNS), bundles = CEIL_DIV(rows, BUNDLE * OWN_M); \
    const uint line = (uint)(item) / WAVE, tile = line / BUNDLE, band = tile / waves; \
    const int slice = band / bundles, row0 = ((band - slice * bundles) * BUNDLE + line % BUNDLE) * OWN_M; \
    const int column0 = ((tile - band * waves) * WAVE + (uint)(item) % WAVE) * COLUMNS; \
    if (row0 >= rows || column0 >= columns) return
