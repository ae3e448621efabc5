// Adds up a product that was split along its depth, always in the same order, and finishes it.

kernel void sum_slices(GRID, IN(parts), int slices, int rows, int columns, int pitch, EPILOGUE_ARGUMENTS) {
    TAKE_ITEM(item);
    READ(float, parts);
    OPEN_EPILOGUE;
    const uint across = CEIL_DIV(columns, LANES);
    const int row = item / across, column = (item - row * across) * LANES;
    vec sum = 0;
    UNROLLED(4)
    for (int slice = 0; slice < slices; slice++) sum += fetch_f32(parts + (slice * rows + row) * pitch + column);
    finish(epilogue, row, column, sum);
}
