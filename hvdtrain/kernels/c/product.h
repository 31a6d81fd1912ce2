/* A matrix product. It follows support.h. oneDNN's is as fast, but compiles and keeps code for each new size. */

#include <stdlib.h>

int fills_registers(void) { return LANES == REGISTER_LANES; }

/* MKL takes a slow path on AMD, where this plain tiling beats it. Elsewhere torch's own is better for large sizes. */
int product_is_faster(void) {
#if defined(__AVX2__)
    __builtin_cpu_init();
    return fills_registers() && __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

int product_lanes(void) { return LANES; }

/* A tile fills three quarters of the registers. */
#define TILE_ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define TILES_PER_BLOCK 16
#define DEPTH_PER_BLOCK 128 /* keeps a panel of `right` in the first cache */
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* The strides are those of `left`. The others are contiguous, and LANES divides their columns. */
typedef struct {
    int64_t rows, depth, columns, row_stride, depth_stride;
    const real *left, *right;
    real *result, scale;
    int adds;
} Product;

INLINE void add_tile(const Product p, int64_t row, int64_t column, int64_t begin, int64_t end, int vectors) {
    vector sums[TILE_ROWS][4];
    const real *left[TILE_ROWS];
    EACH(r, TILE_ROWS) {
        left[r] = p.left + SMALLER(row + r, p.rows - 1) * p.row_stride; /* past the end, the last row is read again */
        EACH(v, vectors) sums[r][v] = (vector){0};
    }
    for (int64_t k = begin; k < end; k++) {
        vector right[4];
        EACH(v, vectors) right[v] = VECTOR_AT(p.right + k * p.columns + column + v * LANES);
        EACH(r, TILE_ROWS) EACH(v, vectors) sums[r][v] += left[r][k * p.depth_stride] * right[v];
    }
    EACH(r, TILE_ROWS) if (row + r < p.rows) EACH(v, vectors) {
        real *result = p.result + (row + r) * p.columns + column + v * LANES;
        VECTOR_AT(result) = (begin || p.adds ? VECTOR_AT(result) : (vector){0}) + sums[r][v] * p.scale;
    }
}

static __attribute__((noinline)) void multiply_tiles(const Product p, int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; block += TILES_PER_BLOCK)
        for (int64_t k = 0; !k || k < p.depth; k += DEPTH_PER_BLOCK)
            for (int64_t column = 0, vectors; column < p.columns; column += vectors * LANES) {
                int64_t left_over = (p.columns - column) / LANES, last = SMALLER(k + DEPTH_PER_BLOCK, p.depth);
                vectors = left_over >= TILE_VECTORS ? TILE_VECTORS : left_over >= 2 ? 2 : 1;
                for (int64_t tile = block; tile < SMALLER(block + TILES_PER_BLOCK, end); tile++)
                    if (vectors == TILE_VECTORS) add_tile(p, tile * TILE_ROWS, column, k, last, TILE_VECTORS);
                    else if (vectors == 2) add_tile(p, tile * TILE_ROWS, column, k, last, 2);
                    else add_tile(p, tile * TILE_ROWS, column, k, last, 1);
            }
}

static __attribute__((noinline)) void multiply(const Product p, int threads) {
    int64_t tiles = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
    if (threads == 1) multiply_tiles(p, 0, tiles); /* OpenMP's call would cost more than a small product */
    else FOR_SHARES(tiles) multiply_tiles(p, begin, end);
}

static real *allocate(int64_t count) {
    real *scratch = malloc(count * sizeof(real));
    if (!scratch) abort();
    return scratch;
}

/* Here `right` is (columns, depth). */
static __attribute__((noinline)) void by_transpose(Product p, int threads) {
    real *turned = allocate(p.depth * p.columns);
    for (int64_t block = 0; block < p.columns; block += LANES)
        for (int64_t k = 0; k < p.depth; k++)
            EACH(lane, LANES) turned[k * p.columns + block + lane] = p.right[(block + lane) * p.depth + k];
    p.right = turned;
    multiply(p, threads);
    free(turned);
}

/* `sizes` are the first five fields of Product. */
void product(const int64_t *sizes, int threads, const real *left, const real *right, real *result, double scale) {
    multiply((Product){sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], left, right, result, scale, 0}, threads);
}
