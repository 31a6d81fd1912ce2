/* A matrix product. It follows support.h. oneDNN's is as fast, but compiles and keeps code for each new size. */

/* MKL leaves AVX-512 unused on AMD, where this plain tiling is twice as fast. Elsewhere torch's own is better. */
int product_is_faster(void) {
#if defined(__AVX512F__)
    __builtin_cpu_init();
    return LANES == REGISTER_LANES && __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

int product_lanes(void) { return LANES; }

#define TILE_ROWS 6 /* by up to four vectors, which fills 24 of the 32 registers */
#define TILES_PER_BLOCK 16
#define DEPTH_PER_BLOCK 128 /* keeps a panel of `right` in the first cache */
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

typedef struct { int64_t rows, depth, columns, row_stride, depth_stride; const real *left, *right; real *result, scale; } Product;

INLINE void add_tile(const Product p, int64_t row, int64_t column, int64_t begin, int64_t end, int vectors) {
    vector sums[TILE_ROWS][4];
    const real *left[TILE_ROWS];
    real *result[TILE_ROWS];
    EACH(r, TILE_ROWS) {
        int64_t own = SMALLER(row + r, p.rows - 1); /* past the end, the last row is worked out again */
        left[r] = p.left + own * p.row_stride;
        result[r] = p.result + own * p.columns + column;
        EACH(v, vectors) sums[r][v] = begin ? VECTOR_AT(result[r] + v * LANES) : (vector){0};
    }
    for (int64_t k = begin; k < end; k++) {
        vector right[4];
        EACH(v, vectors) right[v] = VECTOR_AT(p.right + k * p.columns + column + v * LANES);
        EACH(r, TILE_ROWS) EACH(v, vectors) sums[r][v] += left[r][k * p.depth_stride] * right[v];
    }
    EACH(r, TILE_ROWS) EACH(v, vectors) VECTOR_AT(result[r] + v * LANES) = sums[r][v] * (end == p.depth ? p.scale : 1);
}

/* `sizes` are the first five fields of Product. `right` is contiguous, and LANES divides its columns. */
void product(const int64_t *sizes, int threads, const real *left, const real *right, real *result, double scale) {
    const Product p = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], left, right, result, scale};
    FOR_SHARES((p.rows + TILE_ROWS - 1) / TILE_ROWS)
        for (int64_t block = begin; block < end; block += TILES_PER_BLOCK)
            for (int64_t k = 0; k < p.depth; k += DEPTH_PER_BLOCK)
                for (int64_t column = 0, vectors; column < p.columns; column += vectors * LANES) {
                    int64_t left_over = (p.columns - column) / LANES, last = SMALLER(k + DEPTH_PER_BLOCK, p.depth);
                    vectors = left_over >= 4 ? 4 : left_over >= 2 ? 2 : 1;
                    for (int64_t tile = block; tile < SMALLER(block + TILES_PER_BLOCK, end); tile++)
                        if (vectors == 4) add_tile(p, tile * TILE_ROWS, column, k, last, 4);
                        else if (vectors == 2) add_tile(p, tile * TILE_ROWS, column, k, last, 2);
                        else add_tile(p, tile * TILE_ROWS, column, k, last, 1);
                }
}
